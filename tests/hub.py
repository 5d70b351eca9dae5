"""A stand-in for the Hugging Face Hub, in memory, behind the real client."""

import base64
import hashlib
import json
import re
from importlib import import_module
from urllib.parse import unquote

import huggingface_hub

http = import_module(type(huggingface_hub.get_session()).__module__.partition(".")[0])
ROUTE = re.compile(r"/(api/models/|api/datasets/|datasets/)?(\w+/[\w-]+)/?([\w-]*)/?([^/]*)/?(.*)")


def sha(data):
    return hashlib.sha1(data).hexdigest()


def missing(code):
    return http.Response(404, headers={"X-Error-Code": code})


class Hub:
    def __init__(self):
        self.repos, self.private, self.fetched, self.is_down = {}, {}, [], False

    def client(self):
        return http.Client(transport=http.MockTransport(self.answer))

    def commit(self, name, files):
        history = self.repos.setdefault(name, {})
        history[revision := sha(repr((len(history), files)).encode())] = files
        return revision

    def files(self, name):
        return list(self.repos[name].values())[-1]

    def answer(self, request):
        if self.is_down:
            raise http.ConnectError("The stand-in is down.")
        path, body = unquote(request.url.path), request.read()
        if path == "/api/validate-yaml":
            return http.Response(200, json={})
        if path == "/api/repos/create":
            return self.create(json.loads(body), request)
        if not (route := ROUTE.fullmatch(path)) or route[2] not in self.repos:
            return missing("RepoNotFound")
        _, name, action, revision, file = route.groups()
        revision = list(self.repos[name])[-1] if revision in ("", "main") else revision
        if revision not in self.repos[name]:
            return missing("RevisionNotFound")
        files = self.repos[name][revision]
        if action == "resolve":
            return self.send(request, files, file, revision)
        listing = [
            {"type": "file", "path": path, "oid": sha(data), "size": len(data)}
            for path, data in files.items()
        ]
        if action == "tree":
            return missing("EntryNotFound") if file else http.Response(200, json=listing)
        if action == "paths-info":
            return http.Response(200, json=[f for f in listing if f["path"] in body.decode()])
        if action == "preupload":
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            return http.Response(
                200, json={"files": [f | plain for f in json.loads(body)["files"]]}
            )
        if action == "commit":
            return self.receive(name, dict(files), body, request)
        about = {"id": name, "sha": revision, "private": self.private.get(name)}
        return http.Response(200, json=about | {"siblings": [{"rfilename": f} for f in files]})

    def create(self, asked, request):
        name = f"{asked['organization']}/{asked['name']}"
        if name not in self.repos:
            self.private[name] = asked.get("private") or asked.get("visibility") == "private"
            self.commit(name, {".gitattributes": b""})
        return http.Response(200, json={"url": str(request.url.join(f"/{name}"))})

    def send(self, request, files, file, revision):
        if file not in files:
            return missing("EntryNotFound")
        self.fetched.append(file)
        data = files[file]
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", "")):
            return http.Response(206, content=data[int(part[1]) : int(part[2]) + 1])
        headers = {"X-Repo-Commit": revision, "ETag": sha(data)}
        return http.Response(200, content=data, headers=headers)

    def receive(self, name, files, body, request):
        for change in map(json.loads, body.splitlines()):
            if change["key"] == "file":
                files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
            elif change["key"] == "deletedFile":
                del files[change["value"]["path"]]
        revision = self.commit(name, files)
        url = str(request.url.join(f"/{name}/commit/{revision}"))
        return http.Response(200, json={"commitOid": revision, "commitUrl": url})
