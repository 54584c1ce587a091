"""Renders the kustomizations."""

import os

import yaml

from checks.programs import ROOT, program, run

COMPONENTS = sorted((ROOT / "deploy/components").iterdir())


def render(folder):
    """By kind."""
    documents = list(yaml.safe_load_all(run(program("kubectl"), "kustomize", folder)))
    by_kind = {document["kind"]: document for document in documents}
    assert len(by_kind) == len(documents)
    return by_kind


def render_with_components(name, folder):
    overlay = {
        "resources": [os.path.relpath(ROOT / "deploy" / name, folder)],
        "components": [os.path.relpath(component, folder) for component in COMPONENTS],
    }
    (folder / "kustomization.yaml").write_text(yaml.safe_dump(overlay))
    return render(folder)


def groups(service):
    """The head's, then the workers'."""
    cluster = service["spec"]["rayClusterConfig"]
    return [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]


def container(group):
    return group["template"]["spec"]["containers"][0]


def environment(group):
    """The variables whose values stand in the manifest."""
    return {variable["name"]: variable["value"] for variable in container(group)["env"] if "value" in variable}
