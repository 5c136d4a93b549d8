from tests.helpers import Model, alarms, only
from tests.labels.cases import fit, with_attributes


def test_class_maps():
    train = with_attributes(class_to_idx={"ant": 0, "bee": 1, "cat": 2, "dog": 3})
    report = fit(Model(), train, with_attributes(class_to_idx={"ant": 0, "cat": 1, "dog": 2}))
    assert "'cat' has id 2 in training and 1 in validation" in only(report, "class-map-mismatch").message
    assert alarms(fit(Model(), train, with_attributes(class_to_idx={"ant": 0, "bee": 1, "cat": 2}))) == []


def test_another_dataset_with_a_class_name_in_common_is_a_note():
    train = with_attributes(class_to_idx={"ant": 0, "bee": 1, "cat": 2, "dog": 3})
    report = fit(Model(), train, with_attributes(class_to_idx={"cat": 0, "eel": 1, "fox": 2, "gnu": 3}))
    assert only(report, "class-map-mismatch").severity == "note"


def test_a_hidden_folder_in_one_split():
    train = with_attributes(class_to_idx={".ipynb_checkpoints": 0, "ant": 1, "bee": 2, "cat": 3})
    report = fit(Model(), train, with_attributes(class_to_idx={"ant": 0, "bee": 1, "cat": 2}))
    assert "only one of the two has .ipynb_checkpoints" in only(report, "class-map-mismatch").notes
