import io
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import evowire
from evowire.network.backend import load_keras
from evowire.parallel.thread_pool import open_thread_pool
from tests.families import samples
from tests.helpers import run_cli

pytestmark = pytest.mark.keras

SHORT_SEARCH_SETTINGS = {
    "generations": 1,
    "population": 2,
    "layers": {"depth": (1, 1), "width": (6, 12)},
}


@pytest.fixture(autouse=True, scope="module")
def train_in_main_process():
    """Replace the process pool with one thread, and reduce the training budget.

    A worker process would take longer to import Keras than these runs take to train.
    """
    with (
        mock.patch(
            "evowire.training.keras.engine.open_process_pool", lambda *_: open_thread_pool(1)
        ),
        mock.patch("evowire.training.keras.layer_trainer._FIT_BUDGET", 4e8),
    ):
        yield


def predict_with_cli(run, data):
    result = run_cli("predict", run.path, data)
    assert result.exit_code == 0, result.stderr
    return pd.read_csv(io.StringIO(result.stdout))


def assert_saved_outputs_match_run(run, data):
    """Assert that the checkpoint and model.keras match `run` on `data`.

    Also assert that `show`, the plots and the report succeed.
    """
    model = run.pick()
    keras_model = load_keras().saving.load_model(run.path / "model.keras")
    raw_inputs = model.read(data)
    np.testing.assert_allclose(
        keras_model(raw_inputs), model.compute_outputs(raw_inputs), atol=1e-4, rtol=1e-4
    )
    assert (
        sum(np.prod(weights.shape) for weights in keras_model.trainable_weights) == model.synapses
    )
    pd.testing.assert_frame_equal(evowire.load(run.path).front, run.front)
    assert "multiply-adds" in run_cli("show", run.path, "--id", model.id).stdout
    assert len(run.plot(names=["predictions", "wiring"])) == 2 and run.report().exists()


def test_image_run_trains_resumes_and_exports(tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    x, y = samples.make_images()
    x_test, y_test = samples.make_images(30, 1)
    data_path = tmp_path / "d.npz"
    np.savez(data_path, x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    options = SHORT_SEARCH_SETTINGS | {"folds": 2, "objectives": "test_error,macs"}
    evowire.evolve(data_path, out=tmp_path / "run", **options)
    run = evowire.resume(tmp_path / "run", generations=2)
    uninterrupted_run = evowire.evolve(data_path, **options | {"generations": 2})
    pd.testing.assert_frame_equal(run.front, uninterrupted_run.front)
    accuracy = (predict_with_cli(run, data_path)["y"] == y_test).mean()
    assert accuracy == run.pick().measures["holdout_accuracy"] > 0.85
    assert run.pick(max_macs=run.front["macs"].min()).front_row["macs"] == run.front["macs"].min()
    assert_saved_outputs_match_run(run, x_test)
    litert_runner = Interpreter(
        str(run.export("litert", tmp_path / "m.tflite")[0])
    ).get_signature_runner()
    (probabilities,) = litert_runner(
        **dict.fromkeys(litert_runner.get_input_details(), x_test[..., None].astype("f"))
    ).values()
    np.testing.assert_allclose(probabilities, run.predict_proba(x_test), atol=1e-4)
    export_result = run_cli("export", run.path, "--format", "c", "--out", tmp_path / "m.c")
    assert export_result.exit_code == 2 and "Use --format keras or litert" in export_result.stderr
    with pytest.raises(evowire.InputError, match="rows of shape"):
        run.predict(x_test[:, 1:])


def test_recurrent_model_accepts_sequences_longer_than_training_sequences(tmp_path):
    sequences, y = samples.make_sequences()
    test_sequences, y_test = samples.make_sequences(30, 1, max_length=14)
    run = evowire.evolve(
        samples.pad_sequences(sequences, 0),
        y,
        family="recurrent",
        folds=1,
        out=tmp_path,
        **SHORT_SEARCH_SETTINGS,
    )
    assert (run.predict(test_sequences) == y_test).mean() > 0.85
    assert_saved_outputs_match_run(run, samples.pad_sequences(test_sequences, 0))


def test_recurrent_model_forecasts_time_series(tmp_path):
    table = samples.make_time_series()
    run = evowire.evolve(
        table, family="recurrent", window=4, out=tmp_path / "run", **SHORT_SEARCH_SETTINGS
    )
    assert run.pick().holdout_error < 0.3 * table["load"].std()
    table.assign(load=table["load"].mask(table.index == 299)).to_csv(
        tmp_path / "new.csv", index=False
    )
    predictions = predict_with_cli(run, tmp_path / "new.csv")["load"]
    assert predictions.isna().tolist() == [True] * 4 + [False] * 296
    assert predictions[299] == pytest.approx(table["load"][299], abs=3)
    intervals = run.predict_table(table, 0.9)[4:]
    assert table["load"][4:].between(intervals["load_low"], intervals["load_high"]).mean() > 0.7
    assert_saved_outputs_match_run(run, table)


def test_graph_model_classifies_by_edge_structure(tmp_path):
    train_directory = samples.write_tu_dataset(tmp_path / "old", samples.make_graphs())
    test_directory = samples.write_tu_dataset(
        tmp_path / "new", samples.make_graphs(30, 1, max_node_count=8)
    )
    run = evowire.evolve(
        train_directory, folds=1, out=tmp_path / "run", **SHORT_SEARCH_SETTINGS | {"population": 4}
    )
    assert (predict_with_cli(run, test_directory)["y"] == [-1, 1] * 15).mean() > 0.85
    assert_saved_outputs_match_run(run, test_directory)


def test_autoencoder_reconstructs_curve_and_exports_encoder(tmp_path):
    import onnxruntime

    table = samples.make_curve_table()
    test_table = samples.make_curve_table(50, 1)
    run = evowire.evolve(
        table, family="autoencoder", code=1, out=tmp_path / "run", **SHORT_SEARCH_SETTINGS
    )
    column_stds = (table.std() + 1e-9).to_numpy()
    assert run.pick(max_code=1).holdout_error < 0.25  # A linear autoencoder's error is 0.5.
    predictions = run.predict_table(test_table)
    assert list(predictions) == ["a", "k", "b", "c", "code_1", "reconstruction_error"]
    assert (
        np.abs(predictions[list(test_table)] - test_table) / column_stds
    ).to_numpy().mean() < 0.25
    encoder_path = tmp_path / "encoder.onnx"
    assert (
        run_cli(
            "export", run.path, "--encoder", "--format", "onnx", "--out", encoder_path
        ).exit_code
        == 0
    )
    session = onnxruntime.InferenceSession(encoder_path)
    (latent_codes,) = session.run(None, {session.get_inputs()[0].name: test_table.to_numpy("f")})
    np.testing.assert_allclose(latent_codes[:, 0], predictions["code_1"], atol=1e-4)
    assert_saved_outputs_match_run(run, test_table)


def test_unlabelled_images_default_to_autoencoder(tmp_path):
    x, _ = samples.make_images()
    run = evowire.evolve(x, out=tmp_path, **SHORT_SEARCH_SETTINGS)
    holdout_images = x[run.dataset.holdout_indices].astype(float)
    error = np.sqrt(np.mean((run.predict(holdout_images) - holdout_images) ** 2))
    assert error == pytest.approx(run.pick().holdout_error, rel=1e-4)
    encoder = run.pick().encoder
    np.testing.assert_allclose(
        encoder.to_keras()(x[..., None]), encoder.compute_outputs(x[..., None]), atol=1e-4
    )
    assert_saved_outputs_match_run(run, x)


def test_generator_samples_match_data_mean_and_covariance(tmp_path):
    real_rows = np.random.default_rng(0).multivariate_normal([10, -5], [[4, 1.6], [1.6, 1]], 600)
    run = evowire.evolve(real_rows, family="adversarial", out=tmp_path, **SHORT_SEARCH_SETTINGS)
    first_csv, repeated_csv, other_seed_csv = (
        run_cli("sample", tmp_path, "--seed", seed).stdout for seed in (1, 1, 2)
    )
    generated_rows = pd.read_csv(io.StringIO(first_csv))
    assert first_csv == repeated_csv != other_seed_csv and generated_rows.shape == (1000, 2)
    np.testing.assert_allclose(generated_rows.mean(), [10, -5], atol=0.5)
    np.testing.assert_allclose(generated_rows.cov(), np.cov(real_rows.T), rtol=0.5)
    keras_model = load_keras().saving.load_model(tmp_path / "model.keras")
    latent_vectors = np.random.default_rng(1).normal(size=(1000, keras_model.input_shape[1]))
    np.testing.assert_allclose(keras_model(latent_vectors), generated_rows, atol=1e-4)
    assert (
        sum(np.prod(weights.shape) for weights in keras_model.trainable_weights)
        == run.pick().synapses
    )
    assert run.plot(names=["predictions"])
    with pytest.raises(evowire.InputError, match="evowire sample"):
        run.predict(real_rows)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine": "compiled"}, "--engine compiled"),
        ({"genome": "synapses"}, "--genome synapses"),
        ({"max_synapses": 3}, "smallest convolutional"),
        ({"objectives": "code_size"}, "no objective"),
    ],
)
def test_family_rejects_unsupported_settings(settings, message):
    with pytest.raises(evowire.InputError, match=message):
        evowire.evolve(*samples.make_images(), **settings)
