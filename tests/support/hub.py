"""A stand-in for the Hugging Face hub on loopback, which the real huggingface_hub talks to."""

import contextlib
import hashlib
import json
import re
from urllib.parse import unquote, urlsplit

from tests.support.web import file_answer, serve

_ROUTE = re.compile(
    r"/api/models/(?P<api>[^/]+/[^/]+)(?:/(?P<kind>revision|tree)/(?P<named>[^/]+))?"
    r"|/(?P<repository>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<path>.+)"
)


def commit_of(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


@contextlib.contextmanager
def serve_hub(monkeypatch, cache, repository, branches, token=None):
    """`branches` maps each revision to a folder, and may be changed. `token` gates the files."""
    import huggingface_hub
    from huggingface_hub import constants

    commits = {}

    def answer(request, *_):
        commits.update({commit_of(folder): folder for folder in branches.values()})
        route = _ROUTE.fullmatch(urlsplit(request.path).path)
        if not route or (route["api"] or route["repository"]) != repository:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        folder = (commits | branches).get(unquote(route["named"] or route["revision"] or "main"))
        if folder is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if route["api"]:
            names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
            if route["kind"] == "tree":
                tree = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
                return 200, {}, json.dumps(tree).encode()
            files = [{"rfilename": name} for name in names]
            info = {"id": repository, "sha": commit_of(folder), "siblings": files}
            return 200, {}, json.dumps(info).encode()
        if token and request.headers.get("Authorization") != f"Bearer {token}":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        path = folder / unquote(route["path"])
        status, headers, body = file_answer(path, request.headers)
        tag = hashlib.sha1(path.read_bytes()).hexdigest()
        return status, headers | {"X-Repo-Commit": commit_of(folder), "ETag": f'"{tag}"'}, body

    with serve(cache, meddle=answer) as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_TOKEN", "hf_not_allowed")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        huggingface_hub.close_session()  # which has read the proxy settings
        try:
            yield server
        finally:
            huggingface_hub.close_session()
