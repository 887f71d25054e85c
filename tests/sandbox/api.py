"""A Kubernetes API client on plain dictionaries, which cost a third of the official client's models."""

import contextlib
import copy
import json
import threading
from urllib.parse import urlencode

import urllib3

from tests.sandbox.processes import start_thread

ALL_NAMESPACES = ""


class ApiError(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status = status
        self.message = message


class Api:
    def __init__(self, url, token, ca_file, namespace="default"):
        self.namespace = namespace
        self._url = url
        self._token = token
        self._pool = urllib3.PoolManager(maxsize=32, ca_certs=str(ca_file), retries=False)
        self._kinds = {}

    def with_namespace(self, namespace):
        client = copy.copy(self)
        client.namespace = namespace
        return client

    def open(self, method, path, body=None, headers=None, **query):
        query = {key: value for key, value in query.items() if value is not None}
        response = self._pool.request(
            method,
            f"{self._url}{path}?{urlencode(query)}",
            body=None if body is None else json.dumps(body),
            headers={"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
            | (headers or {}),
            preload_content=False,
        )
        if response.status >= 400:
            is_json = "json" in response.headers.get("Content-Type", "")
            raise ApiError(response.status, response.json()["message"] if is_json else response.data.decode())
        return response

    def call(self, method, path, body=None, headers=None, **query):
        return self.open(method, path, body, headers, **query).json()

    def has_kind(self, kind):
        if kind not in self._kinds:
            accept = {"Accept": "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"}
            for root in ("/api", "/apis"):
                for group in self.call("GET", root, headers=accept)["items"]:
                    version = group["versions"][0]
                    parts = (root, group["metadata"].get("name"), version["version"])
                    for resource in version.get("resources", ()):
                        self._kinds.setdefault(
                            resource["responseKind"]["kind"],
                            ("/".join(filter(None, parts)), resource["resource"], resource["scope"]),
                        )
        return kind in self._kinds

    def path(self, kind, name=None, namespace=None, subresource=None):
        if not self.has_kind(kind):
            raise ApiError(404, f"the API server has no kind {kind}")
        root, plural, scope = self._kinds[kind]
        namespace = self.namespace if namespace is None else namespace
        namespace_segment = f"namespaces/{namespace}" if scope == "Namespaced" and namespace else None
        return "/".join(filter(None, (root, namespace_segment, plural, name, subresource)))

    def get(self, kind, name, namespace=None):
        with ignore_statuses(404):
            return self.call("GET", self.path(kind, name, namespace))

    def list(self, kind, labels=None, namespace=None, fields=None):
        path = self.path(kind, namespace=namespace)
        return self.call("GET", path, labelSelector=labels, fieldSelector=fields)["items"]

    def create(self, body, **query):
        path = self.path(body["kind"], namespace=body["metadata"].get("namespace"))
        return self.call("POST", path, body, fieldValidation="Strict", **query)

    def apply(self, body, **query):
        path = self.path(body["kind"], body["metadata"]["name"], body["metadata"].get("namespace"))
        headers = {"Content-Type": "application/apply-patch+yaml"}
        return self.call("PATCH", path, body, headers, fieldManager="sandbox", force="true", **query)

    def patch(self, kind, name, body, namespace=None, subresource=None, strategic=False):
        headers = {"Content-Type": f"application/{'strategic-' * strategic}merge-patch+json"}
        return self.call("PATCH", self.path(kind, name, namespace, subresource), body, headers)

    def delete(self, kind, name=None, namespace=None, force=False, uid=None):
        """Delete one object, or all objects of `kind` if `name` is None."""
        options = {"gracePeriodSeconds": 0 if force else None, "preconditions": uid and {"uid": uid}}
        with ignore_statuses(404):
            self.call("DELETE", self.path(kind, name, namespace), options)

    def log(self, pod, namespace=None):
        return self.open("GET", self.path("Pod", pod, namespace, "log")).data.decode()


@contextlib.contextmanager
def ignore_statuses(*statuses):
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise


CONNECTION_ERRORS = (urllib3.exceptions.HTTPError, OSError)


class Watch:
    """Caches `objects` by UID and calls `on_event(object, is_deleted)`. Reconnects after an outage."""

    def __init__(self, api, kind, on_event, fields=None):
        self.objects = {}
        self._api = api
        self._path = api.path(kind, namespace=ALL_NAMESPACES)
        self._on_event = on_event
        self._fields = fields
        self._closed = threading.Event()
        self._stream = None

    def start(self):
        start_thread(self._watch_forever)

    def close(self):
        self._closed.set()
        if self._stream:
            with contextlib.suppress(OSError, RuntimeError, ValueError):  # already closed
                self._stream.shutdown()

    def _watch_forever(self):
        while not self._closed.is_set():
            with contextlib.suppress(
                ApiError, ValueError, *CONNECTION_ERRORS
            ):  # ValueError: a truncated line
                self._list_and_watch()
            self._closed.wait(0.2)

    def _list_and_watch(self):
        listing = self._api.call("GET", self._path, fieldSelector=self._fields)
        listed = {item["metadata"]["uid"] for item in listing["items"]}
        for uid in self.objects.keys() - listed:
            self._handle_event(self.objects[uid], is_deleted=True)
        for item in listing["items"]:
            self._handle_event(item, is_deleted=False)
        version = listing["metadata"]["resourceVersion"]
        self._stream = self._api.open(
            "GET", self._path, watch="true", resourceVersion=version, fieldSelector=self._fields
        )
        for line in self._stream:
            event = json.loads(line)
            if event["type"] == "ERROR" or self._closed.is_set():
                return
            self._handle_event(event["object"], is_deleted=event["type"] == "DELETED")

    def _handle_event(self, item, is_deleted):
        if is_deleted:
            self.objects.pop(item["metadata"]["uid"], None)
        else:
            self.objects[item["metadata"]["uid"]] = item
        if not self._closed.is_set():
            self._on_event(item, is_deleted)
