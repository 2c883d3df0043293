from gatewright.flows.tracking import deployed
from gatewright.storage.tables.schema import INHERITED_OPTIONS


def test_the_predict_form_prefills_nothing_that_would_override_training():
    fields = deployed.predict.parameters.properties["reading"]["properties"]
    assert [name for name in INHERITED_OPTIONS if "default" in fields[name]] == []
    assert deployed.train.parameters.properties["reading"]["properties"]["missing"]["default"]
