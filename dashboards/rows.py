"""What the dashboard shows."""

from dashboards.panels import Panel, Queries, figure, health, heat_grid, heat_over_time, lines

SHARD = "{{shard}}"
KEY = "{{key}}"


def selector(name: str, more: str = "") -> str:
    return f'lapstrake_{name}{{model_name="$model"{more}}}'


def of_one_cluster(values: str, by: str = "") -> str:
    """Their sum in the cluster where it is largest. During a KubeRay upgrade Prometheus scrapes two."""
    return f"max by ({by}) (sum by (instance, {by}) ({values}))" if by else f"max(sum by (instance) ({values}))"


def total(name: str, by: str = "") -> str:
    return of_one_cluster(selector(name), by)


def maximum(name: str, by: str = "") -> str:
    return f"max by ({by}) ({selector(name)})"


def rate(name: str, by: str = "", more: str = "") -> str:
    return of_one_cluster(f"rate({selector(name, more)}[$__rate_interval])", by)


def percentiles(name: str) -> Queries:
    return {f"p{at}": f"histogram_quantile({at / 100}, {rate(f'{name}_bucket', 'le')})" for at in (50, 95, 99)}


def mean(name: str, by: str = "") -> str:
    return f"{rate(f'{name}_sum', by)} / {rate(f'{name}_count', by)}"


def overview() -> list[Panel]:
    return [
        figure("Layers uncovered", "Above 0, nothing is generated.", maximum("layers_uncovered"), "red"),
        figure("Layers without a spare", "Losing their shard stops all.", maximum("layers_without_spare"), "orange"),
        figure("Shards up", "Workers that serve.", total("shard_up")),
        figure("Running", "Requests with a sequence slot.", total("num_requests_running")),
        figure("Waiting", "Requests in the queue.", total("num_requests_waiting"), "orange"),
        figure("Tokens a second", "Generated tokens.", rate("generation_tokens_total")),
    ]


def requests() -> list[Panel]:
    tokens = {"prompt": rate("prompt_tokens_total"), "generated": rate("generation_tokens_total")}
    queue = {"running": total("num_requests_running"), "waiting": total("num_requests_waiting")}
    ends = {"{{finished_reason}}": rate("request_success_total", "finished_reason")}
    hits = {"hit rate": f"{rate('prefix_cache_hits_total')} / {rate('prefix_cache_queries_total')}"}
    pressure = {"preempted": rate("num_preemptions_total"), "refused": rate("admission_rejections_total")}
    return [
        lines("Time to first token", "The queue is included.", "s", percentiles("time_to_first_token_seconds")),
        lines("Time between tokens", "From step to step.", "s", percentiles("inter_token_latency_seconds")),
        lines("Throughput", "Tokens a second. Prompts count whole, cached or not.", "short", tokens),
        lines("Queue", "Requests.", "short", queue),
        lines("Time in the queue", "From arrival to admission.", "s", percentiles("request_queue_time_seconds")),
        lines("Request time", "From arrival to the end.", "s", percentiles("e2e_request_latency_seconds")),
        lines("Finish reasons", "Ended requests.", "reqps", ends),
        lines("Prefix cache", "The share of prompt tokens that were cached.", "percentunit", hits),
        lines("Preemptions and refusals", "The cache or the queue was full.", "reqps", pressure),
    ]


def shards() -> list[Panel]:
    def each(name: str) -> str:
        return maximum(f"shard_{name}", "shard")

    held = {f"{SHARD} first": each("first_layer"), f"{SHARD} last": each("last_layer")}
    run = {f"{SHARD} enters": each("start_layer"), f"{SHARD} hands over": each("end_layer")}
    transfer = {SHARD: mean("hop_transfer_seconds", "shard")}
    return [
        health("Health", "Whether each shard serves.", {SHARD: each("up")}),
        lines("Ranges", "The layers that each shard holds.", "none", held),
        lines("Hand-over layers", "The layers that each shard runs on its busiest route.", "none", run),
        lines("Step time", "Mean computing time for a step.", "s", {SHARD: mean("shard_step_seconds", "shard")}),
        lines("Cache use", "Held by running requests.", "percentunit", {SHARD: each("cache_usage_perc")}),
        lines("Requests", "Running on each shard.", "short", {SHARD: each("requests_running")}),
        lines("Transfer time", "Mean time for a step to reach the shard, by two clocks.", "s", transfer),
        lines("Transfer bytes", "Activations passed on.", "Bps", {SHARD: rate("hop_sent_bytes_total", "shard")}),
        lines("Step limit", "Tokens. It falls when memory runs out.", "short", {SHARD: each("max_step_tokens")}),
        lines("Broken links", "Between shards that both serve.", "short", {"links": maximum("links_broken")}),
        lines("Slowness", "Time for a layer, against the other shards'.", "none", {SHARD: each("slowness")}),
        lines(
            "Kernels lost", "1 where transformers' slower layers run instead.", "none", {SHARD: each("kernels_lost")}
        ),
    ]


def keys() -> list[Panel]:
    tokens = {f"{KEY} {kind}": rate(f"key_{kind}_tokens_total", "key") for kind in ("prompt", "generation")}
    calls = {KEY + " {{status}}": rate("key_calls_total", "key, status")}
    return [
        lines("Tokens by key", "Tokens a second, counted as each call ends.", "short", tokens),
        lines("Calls by key", "By status: 429 is a key's limit or a full queue.", "reqps", calls),
        lines("Requests by key", "Running or waiting.", "short", {KEY: total("key_requests_running", "key")}),
    ]


def recoveries_and_rollouts() -> list[Panel]:
    moved = {"moved": of_one_cluster(f"increase({selector('recoveries_total')}[$__rate_interval])")}
    experts = {kind: rate(f"routed_experts_{kind}_bytes_total") for kind in ("sent", "saved")}
    return [
        lines("Recoveries", "Requests moved off a failed route.", "short", moved),
        lines("Recovery pauses", "From the loss to the next token.", "s", percentiles("recovery_pause_seconds")),
        lines("Routed experts", "Bytes returned, and bytes that an offset left out.", "Bps", experts),
    ]


def experts() -> list[Panel]:
    load = of_one_cluster(f"increase({selector('expert_tokens_total')}[$__range])", "layer, band, expert")
    relative = f"max by (layer, band) ({load}) / on (layer) group_left () (avg by (layer) ({load}) > 0)"
    in_layer = {"{{expert}}": rate("expert_tokens_total", "expert", ', layer="$layer"')}
    imbalance = {"{{layer}}": maximum("expert_imbalance", "layer")}
    return [
        heat_grid(
            "Expert heatmap",
            "The busiest expert of each band: its tokens in the time range, over the layer's mean. 1 is even.",
            relative,
            row="layer",
            column="band",
            hottest=3,
        ),
        heat_over_time("Experts of layer $layer", "Tokens a second.", in_layer),
        heat_over_time("Imbalance by layer", "The busiest expert's recent tokens over the mean.", imbalance),
    ]


ROWS = {
    "Overview": overview,
    "Requests": requests,
    "Keys": keys,
    "Shards": shards,
    "Recoveries and rollouts": recoveries_and_rollouts,
    "Experts": experts,
}
