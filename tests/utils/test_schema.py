import pytest

from shardwright import PlanRequest
from shardwright.errors import InputError
from shardwright.utils.schema import InformationalSchema, Schema, added_field, validate_input


class StoredV1(Schema):
    name: str


class StoredV2(StoredV1):
    shard_count: int = added_field(1, ge=1)


class Measurement(InformationalSchema):
    token_count: int


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"workload": {"maxContex": 1}}, r"unknown key workload.maxContex; did you mean maxContext\?"),
        ({"Replicas": 1}, r"did you mean replicas\?"),
        ({"gpus": {"tolerations": [{"zzz": 1}]}}, r"gpus.tolerations\[0\].zzz; known keys: key, operator"),
        (
            {"workload": {"maxContext": 64, "max_context": 32}},
            "given twice, as max_context and as maxContext",
        ),
        ({"replicas": -1}, "replicas: Input should be greater than or equal to 0, got -1"),
        ({"maxContext": 64}, "unknown key maxContext; it belongs under workload"),
        ({"workload": None}, "workload has no value"),
        ({f"k{n}": n for n in range(5000)}, "and 4,990 more"),
        ([], "expected a mapping"),
    ],
)
def test_validate_input_error_names_field(data, message):
    with pytest.raises(InputError, match=message):
        validate_input(PlanRequest, data, "source")


def test_informational_schema_ignores_unknown_keys():
    measurement = validate_input(Measurement, {"tokenCount": 3, "newerKey": 1}, "source")
    assert measurement.model_dump() == {"tokenCount": 3}


def test_added_field_is_serialized_only_when_not_default():
    assert StoredV1.model_validate_json(StoredV2(name="a").model_dump_json()) == StoredV1(name="a")
    assert StoredV2(name="a", shard_count=2).model_dump() == {"name": "a", "shardCount": 2}
