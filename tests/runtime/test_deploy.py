"""The files in deploy/, against the schemas that Ray and KubeRay publish."""

import os
import shlex
from itertools import pairwise
from pathlib import Path

import jsonschema
import pytest
import ray
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from raymerge.config.job_file import load_job, parse_overrides

DEPLOY = Path(__file__).parents[2] / "deploy"


def read(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def closed(schema):
    """Kubernetes drops an unknown key in silence. Here it is an error."""
    if isinstance(schema, list):
        return list(map(closed, schema))
    if not isinstance(schema, dict):
        return schema
    is_object = schema.get("type") == "object" and "properties" in schema
    inner = {key: closed(value) for key, value in schema.items()}
    return inner | ({"additionalProperties": False} if is_object else {})


def test_the_launcher_file_is_valid_and_private():
    config = read("aws.yaml")
    validate_config(prepare_config(config))
    assert config["auth_mode"] == "token"
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    with pytest.raises(jsonschema.ValidationError):
        validate_config(prepare_config(config | {"auth_mode": "none"}))


@pytest.mark.skipif("RAYJOB_CRD" not in os.environ, reason="needs KubeRay's ray.io_rayjobs.yaml")
def test_the_rayjob_fits_kuberays_schema():
    versions = yaml.safe_load(Path(os.environ["RAYJOB_CRD"]).read_text())["spec"]["versions"]
    (schema,) = (closed(v["schema"]["openAPIV3Schema"]) for v in versions if v["name"] == "v1")
    job = read("rayjob.yaml")
    jsonschema.validate(job, schema)
    job["spec"]["backofLimit"] = 3
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(job, schema)


def test_the_rayjob_is_private_and_asks_for_what_it_can_have():
    spec = read("rayjob.yaml")["spec"]
    cluster, words = spec["rayClusterSpec"], shlex.split(spec["entrypoint"])
    keys = parse_overrides([value for flag, value in pairwise(words) if flag == "--set"])
    asked = load_job({"base": "any"}, keys).job.resources
    assert asked.workers == cluster["workerGroupSpecs"][0]["maxReplicas"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert cluster["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
