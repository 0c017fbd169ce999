import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import keras_fed as kf
from keras_fed.errors import CheckpointError, DataError
from tests.engines.http.stores import serving
from tests.hub.packages import real

keras_hub = real("keras_hub")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "very", "café"]
TEXTS, LABELS = ["good film", "very bad film", "bad", "very very good café", "so good"], np.array([1, 0, 0, 1, 1])
CLIENTS = {"a": (TEXTS[:2], LABELS[:2]), "b": (np.array(TEXTS[2:]), LABELS[2:]), "empty": ([], [])}


def classifier(lora=False, words=WORDS):
    keras.utils.set_random_seed(0)
    models = keras_hub.models
    backbone = models.BertBackbone(len(words), 1, 1, 4, 4, dropout=0, max_sequence_length=8)
    preprocessor = models.BertTextClassifierPreprocessor(models.BertTokenizer(vocabulary=words), sequence_length=8)
    task = models.BertTextClassifier(backbone, 2, preprocessor, dropout=0)
    if lora:
        backbone.enable_lora(2)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    task.compile(keras.optimizers.SGD(0.5), loss, metrics=["accuracy"], jit_compile=False)
    return task


def federated(task):
    return kf.FederatedModel.from_keras(task, aggregation="mean", jit_compile=False)


def assert_same_weights(one, other):
    for ours, theirs in zip(one.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_raw_text_trains_as_in_keras_and_is_taken_in_every_form():
    """With one step for each client, a round is one step on the pooled data."""
    fed, central = federated(classifier()), classifier()
    fed.fit(CLIENTS, verbose=0)
    central.fit(TEXTS, LABELS, verbose=0)
    assert_same_weights(fed.model, central)

    expected = central.evaluate(TEXTS, LABELS, verbose=0, return_dict=True)
    frame = pd.DataFrame({"user": list("aabbb"), "text": TEXTS, "label": LABELS})
    forms = [
        CLIENTS,
        [tf.data.Dataset.from_tensor_slices((TEXTS, LABELS)).batch(2)],
        kf.Clients(
            [[*zip(TEXTS, LABELS, strict=True)]], collate=lambda some: tuple(map(list, zip(*some, strict=True)))
        ),
        [(central.preprocessor(TEXTS), LABELS)],  # tokens go to the model as they are
        kf.Clients.from_dataframe(frame, client="user", label="label"),
    ]
    for clients in forms:
        assert fed.evaluate(clients, verbose=0) == pytest.approx({**expected, "num_examples": 5}, rel=1e-4)
    logits = central.predict(TEXTS, verbose=0)
    for x in TEXTS, frame[["user", "text"]], iter([TEXTS[:4], TEXTS[4:]]), tf.data.Dataset.from_tensors(TEXTS):
        np.testing.assert_allclose(fed.predict(x), logits, atol=1e-4)

    with pytest.raises(DataError, match=r"Client 0.*x has 5, y has 4"):
        fed.evaluate([(TEXTS, LABELS[:4])], verbose=0)
    with pytest.raises(DataError, match=r"preprocessor cannot take the columns \['text', 'age'\]"):
        fed.evaluate(kf.Clients.from_dataframe(frame.assign(age=3), client="user", label="label"), verbose=0)


def test_a_language_model_gets_its_labels_from_its_preprocessor(tmp_path):
    models, letters = keras_hub.models, ["!", "a", "b", "Ġ", "ab", "<|endoftext|>"]
    tokenizer = models.GPT2Tokenizer({token: i for i, token in enumerate(letters)}, ["a b"])
    backbone = models.GPT2Backbone(len(letters), 1, 1, 4, 4, dropout=0, max_sequence_length=6)
    task = models.GPT2CausalLM(backbone, models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=6))
    texts, fed = ["ab a", "b"], federated(task)
    expected = task.evaluate(texts, verbose=0, return_dict=True)["loss"]
    assert fed.evaluate({"a": texts}, verbose=0)["loss"] == pytest.approx(expected, rel=1e-5)
    fed.save(tmp_path / "run.kfed")
    loaded = kf.FederatedModel.load(tmp_path / "run.kfed")
    np.testing.assert_allclose(loaded.predict(texts), fed.predict(texts), atol=1e-6)


@pytest.mark.parametrize("name", ["_lora_rank", "_lora_enabled_layers"])
def test_a_backbone_has_the_private_attribute(name):
    assert hasattr(classifier(lora=True).backbone, name)


def test_a_task_with_lora_loads_and_resumes(tmp_path):
    def run(task, rounds):
        fed = federated(task)
        fed.fit(
            CLIENTS, rounds=rounds, callbacks=[kf.callbacks.Checkpoint(tmp_path / "run", every_rounds=1)], verbose=0
        )
        return fed

    fed = run(classifier(lora=True), 1)
    loaded = kf.FederatedModel.load(tmp_path / "run")
    assert len(loaded.model.trainable_weights) == len(fed.model.trainable_weights) == 8  # LoRA's 4, 2 biases, the head
    np.testing.assert_array_equal(loaded.predict(TEXTS), fed.predict(TEXTS))
    loaded.model.backbone.save_lora_weights(str(tmp_path / "adapters.lora.h5"))

    fed.fit(CLIENTS, verbose=0)
    loaded.fit(CLIENTS, verbose=0)
    assert_same_weights(loaded.model, fed.model)
    with pytest.raises(CheckpointError, match="another vocabulary"):
        run(classifier(lora=True, words=[*WORDS[:5], *WORDS[:4:-1]]), 2)
    resumed = run(classifier(lora=True), 2)
    assert resumed.round == 2
    assert_same_weights(resumed.model, fed.model)


def test_a_worker_trains_on_its_own_text(tmp_path):
    local = federated(classifier(lora=True))
    local.fit({"a": CLIENTS["a"]}, verbose=0)
    with serving(tmp_path, {"a": (classifier(lora=True), CLIENTS["a"], {})}) as store:
        fed = kf.FederatedModel.from_keras(classifier(lora=True), engine=store, aggregation="mean", jit_compile=False)
        fed.fit(store.clients(1, timeout=20), verbose=0)
    assert_same_weights(fed.model, local.model)


def test_images_pass_the_preprocessor_in_evaluate_as_in_keras():
    backbone = keras_hub.models.ViTBackbone((4, 4, 3), 2, num_layers=1, num_heads=1, hidden_dim=4, mlp_dim=4)
    converter = keras_hub.layers.ViTImageConverter(image_size=(4, 4), scale=1 / 255)
    preprocessor = keras_hub.models.ViTImageClassifierPreprocessor(converter)
    task = keras_hub.models.ViTImageClassifier(backbone, 2, preprocessor)
    task.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=False)
    images = np.random.default_rng(0).integers(256, size=(5, 4, 4, 3)).astype("uint8")
    expected, fed = task.evaluate(images, LABELS, verbose=0, return_dict=True)["loss"], federated(task)
    assert fed.evaluate([(images, LABELS)], verbose=0)["loss"] == pytest.approx(expected, rel=1e-4)
    np.testing.assert_allclose(fed.predict(images), task.predict(images, verbose=0), atol=1e-5)
