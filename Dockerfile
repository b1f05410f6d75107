# Serves an ONNX export on a CPU, without torch. docs/serving.md has the commands.
FROM python:3.14-slim

# The export's directory, relative to the build context.
ARG EXPORT=export

ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore HF_HUB_OFFLINE=1 CUTLINE_CACHE=/tmp/cutline
WORKDIR /app

COPY ${EXPORT}/requirements.txt ./
RUN pip install --requirement requirements.txt

COPY pyproject.toml README.md LICENSE source/
COPY src source/src
RUN pip install --no-deps ./source

# An export's files may be readable only by their owner.
COPY --chown=65532:65532 ${EXPORT} model

USER 65532:65532
EXPOSE 8000
HEALTHCHECK --start-period=60s CMD ["python", "-c", "import http.client as h, sys; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["cutline", "serve", "--model", "model", "--host", "0.0.0.0"]
