"""guidellm and lm-eval, unmodified, against the default model.

Install them apart, put them on PATH, and run `make test-all`. Installing them takes longer than CI has.
"""

import json
import subprocess

import pytest

from checks.programs import program
from tests import serving

pytestmark = pytest.mark.exhaustive

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTIONS = [
    ("The capital of France is", ["Rome", "Paris", "Oslo"], 1),
    ("Water freezes at zero degrees", ["Celsius", "Kelvin", "north"], 0),
    ("The front of a ship is its", ["stern", "keel", "bow"], 2),
    ("A boat with two hulls is a", ["trimaran", "catamaran", "canoe"], 1),
    ("Seven times eight is", ["54", "56", "64"], 1),
    ("The plank next to the keel is the", ["garboard", "sheer strake", "deck"], 0),
]


@pytest.fixture(scope="module")
def server():
    for name in ("guidellm", "lm_eval"):
        program(name)
    shards = [{"layers": layers, "threads": None, "cache_gib": 0.5} for layers in ("0-14", "10-23")]
    with serving.site() as site:
        yield site.start("clients", MODEL, shards, prefix="/", served_model_name=MODEL)


def test_lm_eval_scores_as_its_hf_backend_does(server, tmp_path):
    rows = [{"text": text, "choices": choices, "gold": gold} for text, choices, gold in QUESTIONS]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "boats", "dataset_path": "json", "dataset_kwargs": {"data_files": str(tmp_path / "data.jsonl")},
        "test_split": "train", "output_type": "multiple_choice", "doc_to_text": "text", "doc_to_choice": "choices",
        "doc_to_target": "gold", "metric_list": [{"metric": "acc"}],
    }  # fmt: skip
    (tmp_path / "boats.yaml").write_text(json.dumps(task))

    def scores(backend, arguments):
        command = ["lm_eval", "--model", backend, "--model_args", arguments, "--tasks", "boats", "--device", "cpu"]
        options = [
            "--include_path",
            tmp_path,
            "--log_samples",
            "--output_path",
            tmp_path / backend,
            "--batch_size",
            "4",
        ]
        subprocess.run(command + options, check=True)
        (samples,) = (tmp_path / backend).rglob("samples_*.jsonl")
        samples = [json.loads(line) for line in samples.read_text().splitlines()]
        answers = [answer for sample in samples for answer in sample["filtered_resps"]]
        return [float(score) for score, _ in answers], [greedy for _, greedy in answers], [s["acc"] for s in samples]

    ours = scores("local-completions", f"model={MODEL},base_url={server.url}/v1/completions")
    theirs = scores("hf", f"pretrained={MODEL},dtype=float32")
    assert len(ours[0]) == 18 and ours[0] == pytest.approx(theirs[0], abs=1e-3) and ours[1:] == theirs[1:]


def test_guidellm_completes_every_request(server, tmp_path):
    command = ["guidellm", "run", "--backend", f"kind=openai_http,target={server.url}", "--profile", "kind=synchronous"]
    command += ["--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=12"]
    command += ["--constraint", "kind=max_requests,count=4", "--output", f"kind=json,path={tmp_path}/out.json"]
    subprocess.run(command, check=True, cwd=tmp_path)
    requests = json.loads((tmp_path / "out.json").read_text())["benchmarks"][0]["requests"]
    assert not requests["errored"] and [each["output_tokens"] for each in requests["successful"]] == [12] * 4
