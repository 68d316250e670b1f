import numpy as np
import pytest
from PIL import Image

from evowire import InputError
from evowire.data.loading import load_prediction_rows
from evowire.driver.plan import load_run_dataset
from evowire.losses import MMD_LOSS
from evowire.settings import parse_settings
from tests.families import samples


def load_test_dataset(data, y=None, **settings):
    dataset, _ = load_dataset_and_family(data, y, **settings)
    return dataset


def load_dataset_and_family(data, y=None, **settings):
    dataset, settings = load_run_dataset(data, y, None, parse_settings(settings))
    return dataset, settings.family


def encode_all_inputs(dataset):
    return dataset.encode_rows(np.arange(len(dataset.x))).x


def write_images(directory, x, y):
    for index, (image, label) in enumerate(zip(x, y, strict=True)):
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / str(label) / f"{index:03}.png")
    return directory


@pytest.mark.parametrize(
    ("shape", "layout", "family"),
    [
        ((5,), "table", "feedforward"),
        ((24, 1), "sequence", "signal"),
        ((100, 6), "sequence", "signal"),
        ((12, 12), "image", "convolutional"),
        ((6, 9, 3), "image", "convolutional"),
    ],
)
def test_array_shape_selects_layout_and_family(shape, layout, family, tmp_path):
    np.savez(
        tmp_path / "d.npz", x=np.random.default_rng(0).random((30, *shape)), y=np.arange(30) % 3
    )
    dataset, selected_family = load_dataset_and_family(tmp_path / "d.npz")
    assert (dataset.schema.layout.name, selected_family, dataset.schema.classes) == (
        layout,
        family,
        (0, 1, 2),
    )


@pytest.mark.parametrize("family", [None, "feedforward"])
def test_predefined_test_rows_are_held_out_and_do_not_affect_schema(family):
    x, y = samples.make_images()
    test_images, labels = samples.make_images(20, 1)
    original, inverted = (
        load_test_dataset(
            {"x_train": x, "y_train": y, "x_test": x_test, "y_test": labels}, family=family
        )
        for x_test in (test_images, 255 - test_images)
    )
    assert original.schema == inverted.schema
    assert original.holdout_indices.tolist() == list(range(60, 80))
    assert sorted(original.get_seen_indices()) == list(range(60))


def test_padding_conventions_encode_identically():
    rows, y = samples.make_sequences()
    lengths = np.array([len(row) for row in rows])
    reference, _ = load_dataset_and_family(rows, y, family="recurrent")
    assert encode_all_inputs(reference)[..., -1].sum(axis=1).tolist() == lengths.tolist()
    for arrays in (
        {"x": samples.pad_sequences(rows, np.nan)},
        {"x": samples.pad_sequences(rows, 0)},
        {"x": samples.pad_sequences(rows, 0, at_end=False)},
        {"x": samples.pad_sequences(rows, -9), "lengths": lengths},
        {"x": samples.pad_sequences(rows, -9), "mask": np.arange(12) < lengths[:, None]},
    ):
        dataset, _ = load_dataset_and_family(arrays | {"y": y}, family="recurrent")
        expected = encode_all_inputs(reference)
        actual = encode_all_inputs(dataset)
        np.testing.assert_allclose(
            actual[actual[..., -1] > 0], expected[expected[..., -1] > 0], atol=1e-5
        )


def test_zeros_between_events_are_not_padding():
    events = np.random.default_rng(0).random((40, 20, 1)) < 0.2
    assert load_test_dataset(events, np.arange(40) % 2).schema.layout.padding is None


def test_tu_dataset_round_trips(tmp_path):
    graph_arrays = samples.make_graphs()
    dataset, family = load_dataset_and_family(
        samples.write_tu_dataset(tmp_path / "DS", graph_arrays)
    )
    assert (family, dataset.schema.classes) == ("graph", (-1, 1))
    expected = np.dstack(
        [graph_arrays["x"], graph_arrays["x"].any(axis=2), graph_arrays["adjacency"]]
    )
    assert np.array_equal(encode_all_inputs(dataset), expected)
    assert np.array_equal(encode_all_inputs(load_test_dataset(graph_arrays)), expected)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("A", "1, 999\n", "from 1 to"),
        ("A", "1, 9\n", "different graphs"),
        ("A", "1, x\n", "lines of numbers"),
        ("node_labels", "1\n", "should have"),
    ],
)
def test_invalid_tu_file_error_names_file(name, text, message, tmp_path):
    directory = samples.write_tu_dataset(tmp_path / "DS", samples.make_graphs())
    (directory / f"DS_{name}.txt").write_text(text)
    with pytest.raises(InputError, match=f"(?=.*DS_{name}).*{message}"):
        load_dataset_and_family(directory)


def test_image_directory_normalizes_orientation_mode_and_bit_depth(tmp_path):
    x, y = samples.make_images()
    write_images(tmp_path / "train", x, y)
    write_images(tmp_path / "Testing", x[:4] // 2, y[:4])
    (tmp_path / "train/0/._000.png").write_text("left by a Mac")
    (tmp_path / "train/0/notes.txt").write_text("no image")
    exif = Image.Exif()
    exif[0x0112] = 6  # EXIF orientation: rotate 90 degrees clockwise
    Image.fromarray(np.rot90(x[0])).save(tmp_path / "train/0/000.png", exif=exif)
    Image.fromarray(x[2]).convert("RGB").save(tmp_path / "train/0/002.png")
    Image.fromarray(x[4].astype(np.uint16) * 257).save(tmp_path / "train/0/004.png")
    Image.fromarray(np.dstack([0 * x[6], 255 - x[6]])).save(tmp_path / "train/0/006.png")
    dataset, _ = load_dataset_and_family(tmp_path)
    assert np.array_equal(dataset.x[:60, ..., 0], np.r_[x[::2], x[1::2]])
    assert (dataset.schema.classes, len(dataset.holdout_indices)) == ((0, 1), 4)
    Image.fromarray(x[0]).resize((80, 90)).save(tmp_path / "large.jpg")
    raw_rows, file_columns = load_prediction_rows(tmp_path / "large.jpg", dataset.schema, [0])
    assert (raw_rows.shape, list(file_columns["file"])) == ((1, 9, 8, 1), ["large.jpg"])
    (tmp_path / "train/1/001.png").write_text("cut off")
    with pytest.raises(InputError, match=r"001\.png"):
        load_dataset_and_family(tmp_path / "train")


def test_window_contains_only_rows_before_target():
    table = samples.make_time_series()
    table.loc[100, "load"] = np.nan
    dataset, _ = load_dataset_and_family(table, window=5, family="recurrent")
    rows = np.setdiff1d(np.arange(5, 300), [100])
    assert np.array_equal(dataset.y[:, 0], table["load"][rows])
    expected = table[["heat", "load"]].to_numpy()[rows[:, None] + np.arange(-5, 0)]
    np.testing.assert_array_equal(dataset.x[..., 1:], expected)
    assert (
        dataset.train_indices.max()
        < dataset.test_indices.min()
        <= dataset.test_indices.max()
        < dataset.holdout_indices.min()
    )
    assert load_test_dataset(table[["load"]], window=5).x.shape == (294, 5, 1)


def test_folds_are_stratified_and_keep_duplicates_together():
    x, y = samples.make_images(40)
    dataset, _ = load_dataset_and_family(np.r_[x, x], np.r_[y, y], holdout=0)
    assert np.array_equal(dataset.fold_ids[:40], dataset.fold_ids[40:])
    assert np.bincount(2 * dataset.fold_ids[:40] + y).tolist() == [4] * 10
    assert load_test_dataset(x, y, folds=1).fold_ids is None


def test_common_scale_requires_common_range():
    pixels = np.random.default_rng(0).integers(17, size=(80, 6))
    assert load_test_dataset(pixels, family="autoencoder").schema.error_name == "RMSE"
    schema = load_test_dataset(samples.make_curve_table(), family="autoencoder").schema
    assert schema.error_name == "RMSE of standardised columns"
    assert schema.output_names == ["a", "k", "b", "c"]


def test_mmd_detects_dropped_mode_and_excess_variance():
    rng = np.random.default_rng(0)

    def sample_mixture(modes, noise_std):
        return rng.choice(modes, (1500, 1)) + noise_std * rng.normal(size=(1500, 1))

    real_samples = sample_mixture([-1, 0, 1], 0.03)
    matching_distance, *mismatched_distances = (
        MMD_LOSS.compute_row_losses(sample_mixture(*parameters), real_samples).mean()
        for parameters in (([-1, 0, 1], 0.03), ([-1, 1], 0.03), ([-1, 0, 1], 0.2))
    )
    assert MMD_LOSS.compute_row_losses(real_samples, real_samples).mean() == pytest.approx(
        0, abs=1e-6
    )
    assert 0 < 5 * matching_distance < min(mismatched_distances)


X, Y = samples.make_images()


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ({"images": X}, {}, "named x and y.*images"),
        ({"x": X, "labels": Y}, {}, "no array y, but has labels"),
        ({"x": Y, "y": Y}, {"family": "recurrent"}, "--window"),
        ({"x": X, "y": Y[1:]}, {}, "60 rows"),
        ({"x": X[:, None], "y": Y}, {}, "channels came first"),
        ({"x": np.where(X > 0, X, np.inf), "y": Y}, {}, "infinite"),
        ({"x": X, "y": Y, "lengths": Y + 20}, {}, "length"),
        ({"x": X, "y": Y, "lengths": Y}, {}, "nothing but padding"),
        ({"x": X, "y": Y}, {"family": "graph"}, "TU format"),
        ({"x": X, "y": Y}, {"inputs": "a"}, "for tables"),
        ({"x": X}, {"family": "convolutional"}, "no targets"),
        ({"x_train": X, "y_train": Y, "x_test": X[:, 1:], "y_test": Y}, {}, "differ in shape"),
        ({"x_train": X, "y_train": Y, "x_test": X, "y_test": Y}, {"holdout": 0.1}, "Drop --hold"),
        (samples.make_time_series(), {"family": "recurrent"}, "--window"),
        (samples.make_time_series()[::-1], {"window": 3}, "oldest first"),
        (samples.make_time_series(), {"window": 290}, "too few"),
        (samples.make_time_series(), {"family": "adversarial"}, "'day'"),
        (samples.make_curve_table(), {"family": "autoencoder", "target": "a"}, "no target"),
    ],
)
def test_invalid_data_error_states_cause(data, settings, message):
    with pytest.raises(InputError, match=message):
        load_dataset_and_family(data, **settings)


def test_object_arrays_are_not_unpickled(tmp_path):
    np.savez(tmp_path / "d.npz", x=np.array([[1], [1, 2]], object))
    with pytest.raises(InputError, match="Python objects"):
        load_dataset_and_family(tmp_path / "d.npz")


def test_string_list_loads_as_categorical_column():
    dataset, family = load_dataset_and_family(
        ["red", "green", "blue"] * 10, np.arange(30.0) % 3 / 2
    )
    assert (family, dataset.schema.columns[0].kind) == ("feedforward", "category")
