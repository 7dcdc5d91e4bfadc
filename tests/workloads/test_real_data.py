"""Each loader is tested on a small data set that is written here in the real layout."""

import gzip
import itertools
import json
import math
import os
import pickle
import random

import numpy as np
import pytest
import torch
from PIL import Image

from factorbench import workloads
from factorbench.errors import BadInput
from factorbench.protocol import Turn
from factorbench.workloads.contract import Setting
from factorbench.workloads.datasets import sharding
from factorbench.workloads.datasets.coco import Coco
from factorbench.workloads.datasets.images import Images
from factorbench.workloads.datasets.movielens import MovieLens
from factorbench.workloads.datasets.squad import Squad
from factorbench.workloads.datasets.subwords import END
from tests.in_torch import trainer
from tests.support import planned
from tests.worker.turns import take_turn

pytestmark = pytest.mark.framework
WORDS = ["red", "green", "blue", "cat", "dog", "bird", "runs", "sits", "sings"]


def sentences(count):
    return [" ".join(random.Random(index).choices(WORDS, k=6)) for index in range(count)]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def imagenet(root):
    for part, shade, index in itertools.product(("train", "val"), (0, 1), range(4)):
        (root / part / f"n0{shade}").mkdir(parents=True, exist_ok=True)
        Image.new("L" if index else "RGB", (50 + index, 70), "white" if shade else "black").save(
            root / part / f"n0{shade}/{index}.JPEG"
        )


def cifar(root, binary=False):
    labels = [0, 1] * 4
    pixels = np.repeat(np.array(labels, np.uint8)[:, None] * 255, 3072, axis=1)
    for name in ("data_batch_1", "data_batch_2", "test_batch"):
        if binary:
            write(root / f"{name}.bin", np.column_stack([labels, pixels]).astype(np.uint8).tobytes())
        else:
            write(root / "cifar-10-batches-py" / name, pickle.dumps({b"data": pixels, b"labels": labels}, 2))


def idx(root):
    for part in ("train", "t10k"):
        images = b"\0\0\x08\x03" + np.array([8, 4, 4], ">u4").tobytes() + (b"\0" * 16 + b"\xff" * 16) * 4
        write(root / f"{part}-images-idx3-ubyte.gz", gzip.compress(images))
        write(root / f"{part}-labels-idx1-ubyte", b"\0\0\x08\x01\0\0\0\x08" + b"\0\1" * 4)


def coco(root):
    for part in ("train2017", "val2017"):
        (root / part).mkdir()
        for index in range(4):
            Image.new("RGB", (128, 64), "grey").save(root / part / f"{index}.jpg")
        shape = {"bbox": [32, 16, 64, 32], "segmentation": [[32, 16, 96, 16, 96, 48, 32, 48]], "category_id": 90}
        content = {
            "images": [{"id": index, "file_name": f"{index}.jpg", "width": 128, "height": 64} for index in range(4)],
            "annotations": [{"id": index + 1, "image_id": index % 4, **shape} for index in range(4)],
            "categories": [{"id": 1}, {"id": 90}],
        }
        write(root / f"annotations/instances_{part}.json", json.dumps(content))


def wmt(root):
    for name, count in (("europarl-v7.de-en", 60), ("newstest2014", 5)):
        write(root / f"{name}.en", "\n".join(sentences(count)) + "\n")
        write(root / f"{name}.de", "\r\n".join(sentences(count)) + "\r\n")


def movielens(root):
    rows = [f"{user},{item},3.5,{1000 - item}" for user in (7, 8, 9) for item in range(20 * user, 20 * user + 20)]
    write(root / "ml-20m/ratings.csv", "\n".join(["userId,movieId,rating,timestamp", *rows, "10,1,5,1"]))


def criteo(root):
    rows = "\n".join(
        "\t".join([str(index % 2), "-1", "", str(index), *"7" * 10, "", *["a1b2c3d4"] * 25]) for index in range(20)
    )
    write(root / "day_0.gz", gzip.compress(rows.encode()))
    write(root / "day_1", rows)


def squad(root):
    asked = [
        {"id": f"q{index}", "question": "Who sings?", "answers": [{"answer_start": 13, "text": "blue bird"}]}
        for index in range(4)
    ]
    for part in ("train", "dev"):
        write(
            root / f"{part}-v1.1.json",
            json.dumps({"data": [{"paragraphs": [{"context": "At dawn, the blue bird sings.", "qas": asked}]}]}),
        )
    write(root / "glove.840B.300d.txt", "bird" + " 0.5" * 300)


def text(root):
    write(root / "part-00000-of-00500", "\n".join(sentences(100)))
    write(root / "eval.txt", "\n".join(sentences(30)))


def text_with_one_word_held_out(root):
    text(root)
    write(root / "eval.txt", "cat " * 200)


def setting(root, batch=2, devices=1):
    return Setting("tiny", batch, devices, data=str(root))


def build(name, root):
    return workloads.implementation(name, "torch").build(setting(root))


def train_and_evaluate(name, root):
    stepper = trainer(build(name, root))
    take_turn(stepper, Turn(12))
    return stepper.evaluate()


@pytest.mark.parametrize(
    ("name", "make", "score_of_constant_output"),
    [
        ("resnet50", imagenet, 0.5),  # Half of the images are of the first class.
        ("resnet18", cifar, 0.5),
        ("ssd", coco, 0),  # Each of 81 classes gets 1/81, which is below the threshold for a detection.
        ("maskrcnn", coco, 0),
        ("gnmt", wmt, 0),  # Every translation is empty.
        ("transformer", wmt, 0),
        ("ncf", movielens, 0),  # A tie is a miss.
        ("dlrm", criteo, 0.5),  # The ROC curve is the diagonal.
        ("drqa", squad, 0),  # The answer is the passage's first word.
        ("bert", text, 0),  # Every guess is the padding token.
        ("gpt", text, 128),  # All 128 tokens are equally likely.
    ],
)
def test_each_model_trains_on_its_data_set_and_scores_as_a_constant_once_zeroed(
    tmp_path, name, make, score_of_constant_output
):
    make(tmp_path)
    training = build(name, tmp_path)
    stepper = trainer(training)
    initial_weights = torch.cat([weight.detach().flatten() for weight in training.model.parameters()])
    turn = take_turn(stepper, Turn(12))
    weights = torch.cat([weight.detach().flatten() for weight in training.model.parameters()])
    assert 0 <= turn.input_wait_seconds < turn.seconds
    assert weights.isfinite().all()
    assert not weights.equal(initial_weights)
    for parameter_name, weight in training.model.named_parameters():
        # GNMT divides its attention's direction by the norm.
        if not parameter_name.endswith("direction"):
            weight.detach().zero_()
    assert stepper.evaluate() == pytest.approx(score_of_constant_output, rel=1e-5)


def classifier(right_images):
    """Return a predictor that tells white from black for the first few images, and is wrong about the rest."""

    def predict(pixels):
        is_white = pixels.mean((1, 2, 3)) > 128
        return np.eye(2)[np.where(np.arange(len(pixels)) < right_images, is_white, ~is_white).astype(int)]

    return predict


def detector(box_rows=32, mask_rows=32):
    """Return a predictor that finds the top rows of the object, which is 32 by 32 pixels in the resized image."""
    masks = np.zeros((1, 1, 64, 64), np.float32)
    masks[..., 16 : 16 + mask_rows, 16:48] = 1
    detection = {"boxes": np.array([[16, 16, 48, 16 + box_rows]]), "labels": [2], "scores": [1], "masks": masks}
    return lambda pixels: [detection] * len(pixels)


def translator(words):
    """Return a predictor that copies the first words of the source. Both languages have the same six, a token each."""

    def predict(source, prefix):
        position = prefix.shape[1] - 1
        return np.eye(128)[source[:, position, None] if position < words else np.full((len(source), 1), END)]

    return predict


def recommender(known_users):
    """Return a predictor that ranks the held-out item first for some users, and last for the others."""
    return lambda users, items: (items == 20 * users) * np.where(users < known_users, 1.0, -1.0)


def row_number(counts, _):
    """Return each row's number, which the third count holds. The odd rows are the clicks."""
    return np.expm1(counts[:, 2]).round()


def answerer(first_word, last_word):
    return lambda passage, *_: np.tile(np.eye(8)[:, [first_word, last_word]], (len(passage), 1, 1))


def unmasker(right_positions):
    """Return a predictor that guesses the commonest token at some of the three masked positions, and else padding."""

    def predict(tokens, positions):
        guesses = np.zeros_like(positions)
        guesses[:, :right_positions] = np.bincount(tokens.ravel()).argmax()
        return (np.eye(128)[guesses],)

    return predict


def language_model(*probabilities):
    """Return a predictor that gives the next tokens these probabilities in turn."""

    def predict(tokens, following):
        assert (following[:, :-1] == tokens[:, 1:]).all()
        return -np.log(np.resize(probabilities, tokens.shape))

    return predict


# An overlap of 20/32 passes 3 of COCO's 10 thresholds, which run from 0.5 to 0.95.
PARTIAL_AP = 0.3
# With 5 words of 6 every n-gram is right, which leaves the brevity penalty.
PARTIAL_BLEU = 100 * math.exp(1 - 6 / 5)


@pytest.mark.parametrize(
    ("name", "make", "perfect", "perfect_score", "flawed", "flawed_score"),
    [
        ("resnet50", imagenet, classifier(8), 1, classifier(3), 3 / 8),
        ("resnet18", cifar, classifier(8), 1, classifier(5), 5 / 8),
        ("ssd", coco, detector(), 1, detector(box_rows=20), PARTIAL_AP),
        # Mask AP is scaled by MLPerf's target for boxes over its target for masks.
        ("maskrcnn", coco, detector(), 1, detector(mask_rows=20), PARTIAL_AP * 0.377 / 0.339),
        ("gnmt", wmt, translator(6), 100, translator(5), PARTIAL_BLEU),
        ("transformer", wmt, translator(6), 100, translator(5), PARTIAL_BLEU),
        ("ncf", movielens, recommender(3), 1, recommender(1), 1 / 3),
        # By row number, the ten clicks outrank 1, 2, ..., 10 of the ten other rows, which is 55 of 100 pairs.
        ("dlrm", criteo, lambda *batch: row_number(*batch) % 2, 1, row_number, 0.55),
        # For the answer "blue bird", "the blue bird sings" has a precision of 2/3, since articles do not count.
        ("drqa", squad, answerer(4, 5), 1, answerer(3, 6), 0.8),
        ("bert", text_with_one_word_held_out, unmasker(3), 1, unmasker(1), 1 / 3),
        # Perplexity is the geometric mean of 2 and 8.
        ("gpt", text, language_model(1), 1, language_model(1 / 2, 1 / 8), 4),
    ],
)
def test_each_workload_scores_a_perfect_and_a_flawed_predictor_as_calculated_by_hand(
    tmp_path, name, make, perfect, perfect_score, flawed, flawed_score
):
    make(tmp_path)
    evaluate = build(name, tmp_path).evaluate
    assert (evaluate(perfect), evaluate(flawed)) == pytest.approx((perfect_score, flawed_score))


@pytest.mark.parametrize("make", [imagenet, cifar, idx, lambda root: cifar(root, binary=True)])
def test_images_keep_their_labels(tmp_path, make):
    make(tmp_path)
    images = Images(setting(tmp_path, 8), 16)
    pixels, labels = next(images.batches(0))
    assert (pixels.shape, (pixels.mean((1, 2, 3)) > 128).tolist()) == ((8, 16, 16, 3), labels.astype(bool).tolist())
    assert images.top1(lambda x: np.eye(2)[(x.mean((1, 2, 3)) > 128).astype(int)]) == 1
    assert images.top1(lambda x: np.zeros((len(x), 2))) == 0.5


def test_cocos_own_boxes_and_masks_score_an_ap_of_one(tmp_path):
    coco(tmp_path)
    data = Coco(setting(tmp_path), (64, 64), masks=True)
    _, boxes, masks, labels, _ = next(data.batches(0))
    assert (boxes[0].tolist(), labels[0].tolist(), masks[0].sum()) == ([[16, 16, 48, 48]], [2], 32 * 32)
    detection = {"boxes": boxes[0], "labels": labels[0], "scores": [1], "masks": masks[0][:, None].astype(np.float32)}
    assert data.average_precision(lambda x: [detection] * len(x)) == pytest.approx(1)
    assert data.average_precision(lambda x: [detection | {"masks": 0 * detection["masks"]}] * len(x)) == 0


def test_each_users_last_item_is_held_out_and_ties_are_misses(tmp_path):
    movielens(tmp_path)
    ratings = MovieLens(setting(tmp_path, 57), negatives=0)
    _, items, _ = next(ratings.batches(0))
    assert (ratings.users, set(range(60)) - set(items)) == (3, {0, 20, 40})
    assert ratings.hit_rate(lambda users, items: 1.0 * (items == 20 * users)) == 1
    assert ratings.hit_rate(lambda users, items: 0.0 * items) == 0


def test_squads_f1_by_hand(tmp_path):
    squad(tmp_path)
    data = Squad(setting(tmp_path), 50)
    assert next(data.batches(0))[-1].tolist() == [[4, 5]] * 2
    bird = lambda passage, *_: np.tile(np.eye(8)[5][:, None], (len(passage), 1, 2))  # noqa: E731
    assert data.f1(bird) == pytest.approx(2 / 3)


def test_ranks_share_no_example_and_miss_none():
    two = Setting("tiny", 5, 2)
    in_memory = [
        index for rank in (0, 1) for batch in itertools.islice(sharding.indices(30, two, rank), 3) for index in batch
    ]
    streamed = [
        index for rank in (0, 1) for index in itertools.islice(sharding.shuffled(lambda: range(30), two, rank), 15)
    ]
    assert sorted(in_memory) == sorted(streamed) == list(range(30)) != in_memory


class Payload:
    def __reduce__(self):
        return os.getpid, ()


@pytest.mark.parametrize(
    ("name", "make", "file", "damage", "message"),
    [
        ("resnet50", imagenet, "train/n01/2.JPEG", lambda data: data[:100], ": not a readable image"),
        (
            "resnet18",
            lambda root: cifar(root, binary=True),
            "data_batch_2.bin",
            lambda data: data[:-1],
            ": record 8 is truncated",
        ),
        (
            "resnet18",
            cifar,
            "cifar-10-batches-py/test_batch",
            lambda _: pickle.dumps(Payload()),
            ": not a whole CIFAR-10",
        ),
        (
            "ssd",
            coco,
            "annotations/instances_val2017.json",
            lambda data: data.replace(b"bbox", b"box", 1),
            ": annotations[0] has no bbox",
        ),
        ("gnmt", wmt, "europarl-v7.de-en.de", lambda data: data + b"mehr\n", ":61: this line has no partner"),
        ("gpt", text, "part-00000-of-00500", lambda data: b"one\n\xff" + data, ":2: not UTF-8"),
        ("ncf", movielens, "ml-20m/ratings.csv", lambda data: data.replace(b"7,141,", b"7,"), ":3: expected user"),
        ("dlrm", criteo, "day_1", lambda data: data[:-100], ":20: expected 0 or 1"),
        ("drqa", squad, "dev-v1.1.json", lambda data: data.replace(b"13", b"99", 1), ": question q0 is not in SQuAD"),
    ],
)
def test_a_damaged_record_gets_its_file_and_place(tmp_path, name, make, file, damage, message):
    make(tmp_path)
    write(tmp_path / file, damage((tmp_path / file).read_bytes()))
    with pytest.raises(BadInput) as raised:
        train_and_evaluate(name, tmp_path)
    assert str(raised.value).startswith(f"{tmp_path / file}{message}")


@pytest.mark.parametrize("name", [name for name in workloads.NAMES if workloads.spec(name).data])
def test_a_wrong_folder_gets_the_layout_that_was_expected_before_anything_starts(tmp_path, name):
    write(tmp_path / "holiday.png", "")
    with pytest.raises(BadInput) as raised:
        planned(f"workloads: {name}\ndata: {tmp_path}")
    assert str(raised.value) == f"{tmp_path} holds holiday.png; expected {workloads.spec(name).data.expected}"
