"""GET /openapi.json: the table of routes and the schemas of their requests, as OpenAPI 3.1."""

import re
from collections.abc import Sequence

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.routing import compile_path

from router.api.endpoint import Endpoint
from router.api.long_json import dumps
from router.json_types import Json

SECURITY_SCHEMES = {
    "api_key": {"type": "http", "scheme": "bearer", "description": "Needed only where the service has keys."},
    "x_api_key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    "admin_key": {"type": "http", "scheme": "bearer"},
}
ERROR = {
    "type": "object",
    "properties": {
        "error": {
            "type": "object",
            "properties": {"message": {"type": "string"}, "type": {"type": "string"}},
            "required": ["message", "type"],
        }
    },
}


def describe(*, public: Sequence[Endpoint], for_users: Sequence[Endpoint], for_admins: Sequence[Endpoint]) -> str:
    bodies = dict.fromkeys(each.body for each in (*public, *for_users, *for_admins) if each.body)
    references, definitions = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    paths: Json = {}
    for endpoints, schemes in ((public, []), (for_users, ["api_key", "x_api_key"]), (for_admins, ["admin_key"])):
        for endpoint in endpoints:
            body = references[endpoint.body, "validation"] if endpoint.body else None
            security: list[Json] = [{name: []} for name in schemes]
            for route in endpoint.paths.split():
                _, path, variables = compile_path(route)
                for method in endpoint.methods.lower().split():
                    operation = _operation(endpoint, method, path, list(variables), body)
                    paths.setdefault(path, {})[method] = operation | {"security": security}
    components = {"schemas": definitions["$defs"] | {"Error": ERROR}, "securitySchemes": SECURITY_SCHEMES}
    info = {"title": "Lapstrake", "version": "1"}
    return dumps({"openapi": "3.1.0", "info": info, "paths": paths, "components": components})


def _operation(endpoint: Endpoint, method: str, path: str, variables: list[str], body: Json | None) -> Json:
    content: Json = {endpoint.media_type: {}}
    if any(model and "stream" in model.model_fields for model in (endpoint.body, endpoint.query)):
        content["text/event-stream"] = {}
    error = {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}
    parameters = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in variables]
    operation: Json = {
        "operationId": "_".join([method, *re.findall(r"\w+", path)]),
        "summary": endpoint.summary,
        "parameters": parameters + (_query_parameters(endpoint.query) if endpoint.query else []),
        "responses": {
            "200": {"description": "Success", "content": content},
            "default": {"description": "An error that names its cause", "content": error},
        },
    }
    if body and method != "get":
        operation["requestBody"] = {"content": {"application/json": {"schema": body}}}
    return operation


def _query_parameters(query: type[BaseModel]) -> list[Json]:
    properties = query.model_json_schema()["properties"]
    return [{"name": name, "in": "query", "schema": schema} for name, schema in properties.items()]
