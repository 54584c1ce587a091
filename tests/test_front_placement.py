"""Where the router and the front ends go, and what a config's `deployments` may say of them."""

import pytest
from ray.serve._private.build_app import build_app

from lapstrake import build
from lapstrake.commands.check import check
from lapstrake.placement.cluster import Node
from lapstrake.placement.front import place_front
from lapstrake.placement.packing import why_unplaceable
from lapstrake.settings import Settings
from shards.protocol.errors import SetupError

STABLE = {"role": "stable"}


def placed(overrides=None, **args):
    return place_front(Settings.read({"model": "m"} | args), [], overrides or {})


def test_front_ends_follow_the_routers_labels_unless_they_have_a_place():
    router = {"label_selector": STABLE}
    assert placed(router=router).api.demand.selector == STABLE
    assert placed(router=router, api={"label_selector": {"role": "edge"}}).api.demand.selector == {"role": "edge"}
    assert placed(router=router, api={"resources": {"edge": 1}}).api.demand.selector == {}


@pytest.mark.parametrize("amount", [1, 0.01])
def test_front_ends_fit_beside_a_router_that_asks_for_all_of_a_resource(amount):
    front = placed(router={"resources": {"stable": amount}}, api={"replicas": 8})
    demands = [front.router.demand, front.api.demand]
    assert why_unplaceable(demands, [], [Node({"stable": amount})]) is None
    assert "api asks for `stable`" in why_unplaceable(demands[1:], [], [Node({})])


def test_front_ends_get_the_labels_and_environment_that_deployments_give_the_router():
    overrides = {"label_selector": STABLE, "runtime_env": {"env_vars": {"HF_TOKEN": "t"}, "working_dir": "w"}}
    options = placed(overrides, router={"label_selector": {"role": "old"}}).api.options["ray_actor_options"]
    assert options["label_selector"] == STABLE
    assert options["runtime_env"]["working_dir"] == "w"
    assert {"HF_TOKEN": "t", "TOKENIZERS_PARALLELISM": "false"}.items() <= options["runtime_env"]["env_vars"].items()


def test_replicas_and_their_spread_reach_serve():
    router, api = placed(router={"replicas": 2, "max_replicas_per_node": 1}, api={"replicas": 3})
    assert (router.options["num_replicas"], router.options["max_replicas_per_node"]) == (2, 1)
    assert (api.options["num_replicas"], api.demand.copies, router.demand.max_per_node) == (3, 3, 1)


@pytest.fixture
def args(checkpoint):
    return {"model": str(checkpoint("mixtral")), "shards": [{"layers": "0-7", "name": "api"}]}


def test_a_shard_named_api_keeps_its_name(args, monkeypatch):
    """Serve would rename one of two deployments that share a name, and `deployments` could then miss the shard."""
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    built = build_app(build(args), name="a")
    classes = {each.name: each.func_or_class.__name__ for each in built.deployments}
    assert classes == {"api": "ShardReplica", "router": "RouterReplica", "api_": "FrontEnd"}


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"name": "router", "user_config": {"max_queued_request": 3}}, "cannot change `max_queued_request`"),
        ({"name": "api_", "user_config": {"max_answer_mib": 0}}, "`max_answer_mib` is wrong"),
        ({"name": "api", "user_config": {"max_answer_mib": 1}}, "takes no `user_config`: move it to router or api_"),
        ({"name": "layers-0-7", "num_replicas": 2}, "which is not built: use router, api_, api"),
    ],
)
def test_check_refuses_wrong_deployments(args, entry, cause):
    with pytest.raises(SetupError, match=cause):
        check({"applications": [{"import_path": "lapstrake:build", "args": args, "deployments": [entry]}]}, local=False)


def test_check_takes_right_deployments(args):
    entries = [{"name": "api", "num_replicas": 2}, {"name": "api_", "user_config": {"max_queued_requests": 3}}]
    app = {"import_path": "lapstrake:build", "args": args, "deployments": entries}
    assert "  api: layers 0-7" in check({"applications": [app]}, local=False)[1]
