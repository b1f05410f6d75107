"""Profile the default encoder on one core, and compare it with the core's peak int8 throughput."""

import argparse
import json
import math
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from harness import measure_seconds, print_machine_info, print_metrics

from cutline.data.images import load_square_pixels
from cutline.data.synthetic import draw_sample_images
from cutline.features.extractor import load_default_extractor
from cutline.models.model_directory import ENCODER_GRAPH
from cutline.onnx_graphs.sessions import onnxruntime, open_session  # with telemetry disabled

RUN_COUNT, MATRIX_SIZES = 30, (256, 512, 768, 1024, 2048)


def measure_min_seconds(function, *arguments):
    return min(measure_seconds(function, *arguments) for _ in range(RUN_COUNT))


def measure_matmul_throughput(size, directory):
    """Return operations per second for a square int8 product, in ONNX Runtime and in oneDNN."""
    import onnx
    import torch
    from onnx import TensorProto, helper, numpy_helper

    from cutline.onnx_graphs.quantization import WEIGHT_LIMIT

    torch.set_num_threads(1)
    weights = np.random.default_rng(0).integers(-WEIGHT_LIMIT, WEIGHT_LIMIT, (size, size), np.int8)
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "w"], ["y"])],
        "matmul",
        [helper.make_tensor_value_info("x", TensorProto.UINT8, [size, size])],
        [helper.make_tensor_value_info("y", TensorProto.INT32, [size, size])],
        [numpy_helper.from_array(weights, "w")],
    )
    opsets, path = [helper.make_opsetid("", 20)], directory / "matmul.onnx"
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    session, matrix = open_session(path, 1), torch.from_numpy(weights)
    seconds = {"onnxruntime": measure_min_seconds(session.run, None, {"x": weights.view(np.uint8)})}
    if torch.cpu.get_capabilities().get("avx512_vnni"):  # otherwise torch uses a scalar loop
        seconds["torch"] = measure_min_seconds(torch._int_mm, matrix, matrix)
    return {backend: 2 * size**3 / seconds[backend] for backend in seconds}


def profile_graph(graph_path, inputs, directory):
    """Return the time spent in each operator type, and the int8 operations in one run."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_profiling = 1, True
    options.profile_file_prefix = str(directory / "profile")
    session = onnxruntime.InferenceSession(graph_path, options)
    measure_min_seconds(session.run, None, inputs)
    durations, operation_count = Counter(), 0
    for event in json.loads(Path(session.end_profiling()).read_bytes()):
        if not event["name"].endswith("_kernel_time"):
            continue
        durations[operator := event["args"]["op_name"]] += event["dur"]
        if operator == "MatMulIntegerToFloat":
            [input_shape] = event["args"]["input_type_shape"][0].values()
            [output_shape] = event["args"]["output_type_shape"][0].values()
            operation_count += 2 * math.prod(input_shape) * output_shape[-1] / RUN_COUNT
    return durations, operation_count


def build_parser():
    return argparse.ArgumentParser(description=__doc__)


def main(_arguments):
    print_machine_info()
    extractor = load_default_extractor()
    graph_path, size = extractor.directory / ENCODER_GRAPH, extractor.config.vision.image_size
    inputs = {"pixels": load_square_pixels(draw_sample_images(1)[0], size)[None]}
    seconds = measure_min_seconds(open_session(graph_path, 1).run, None, inputs)
    with tempfile.TemporaryDirectory() as directory:
        durations, operation_count = profile_graph(graph_path, inputs, Path(directory))
        throughputs = [measure_matmul_throughput(size, Path(directory)) for size in MATRIX_SIZES]
    peaks = {backend: max(entry[backend] for entry in throughputs) for backend in throughputs[0]}
    print_metrics(
        "encoder",
        seconds=seconds,
        int8_operations=operation_count,
        operations_per_second=operation_count / seconds,
        peak=peaks,
        fraction_of_peak={name: operation_count / seconds / peak for name, peak in peaks.items()},
        time_fractions={name: time / durations.total() for name, time in durations.most_common(10)},
    )


if __name__ == "__main__":
    main(build_parser().parse_args())
