from cutline.inspection.cluster_labels import label_clusters


def test_label_has_what_sets_a_cluster_apart_and_not_what_all_share():
    labels = [0] * 4 + [1] * 4 + [2] * 4
    texts = ["a photo of a red boot"] * 3 + ["a photo of a clog"]
    texts += [f"a photo of a {color} sandal" for color in ("blue", "green", "pink", "grey")]
    captions = [[text] for text in texts] + [[]] * 4
    columns = {
        "type": ["Boot"] * 4 + [""] * 8,
        "size": ["40"] * 4 + ["36"] * 3 + ["40"] * 5,
        "shop": ["Main"] * 12,
        "sku": list(map(str, range(12))),
    }
    boots, sandals, others = label_clusters(labels, captions, columns)
    assert (boots.title, boots.traits[0]) == ("Boot, size 40, red", "type is Boot in 100%")
    assert sandals.title == "size 36, sandal"
    assert sandals.traits == ["size is 36 in 75%", "“sandal” in 100%"]
    assert others.title == "size 40"
