"""Serves a store's overview and its masked reports on loopback, and nothing else of the store."""

import contextlib
import mimetypes
import os
import re
import shutil
import threading
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

from eval_pipeline.model import InputError, StoreError
from eval_pipeline.reports import store_pages
from eval_pipeline.reports.store_summary import SuiteKey, SummaryReader
from eval_pipeline.store import Record, Store

HOST = "127.0.0.1"
_EVALUATION_ID = re.compile(r"[\w-]{1,64}", re.ASCII)


class _NotFoundError(Exception):
    """The request names a page, suite or evaluation that does not exist."""


class _ReportServer(ThreadingHTTPServer):
    def __init__(self, store: Store, host: str, port: int) -> None:
        super().__init__((host, port), _ReportHandler)
        self.store, self.reader = store, SummaryReader(store)
        suffix = "" if self.server_port == 80 else f":{self.server_port}"
        self.allowed_hosts = host + suffix, "localhost" + suffix


class _ReportHandler(BaseHTTPRequestHandler):
    server: _ReportServer

    def do_GET(self) -> None:
        # Prevents DNS rebinding, which would let a web page read the reports.
        if self.headers.get("host") not in self.server.allowed_hosts:
            return self.send_error(HTTPStatus.FORBIDDEN)
        with contextlib.suppress(ConnectionError):  # the browser cancelled the request
            try:
                self._route_request()
            except _NotFoundError as error:
                self._send_error_page(HTTPStatus.NOT_FOUND, error)
            except InputError as error:
                self._send_error_page(HTTPStatus.BAD_REQUEST, error)
            except StoreError as error:
                self._send_error_page(HTTPStatus.SERVICE_UNAVAILABLE, error)

    def log_message(self, format: str, *args: object) -> None:
        """Suppress the access log, which would interleave with Dagster's output."""

    def _route_request(self) -> None:
        path, _, query = self.path.partition("?")
        parameters, server = dict(parse_qsl(query)), self.server
        match path:
            case "/":
                suites = server.reader.read_suites()
                self._send_page(store_pages.render_suites_page(server.store.location, suites))
            case "/suite":
                self._send_page(self._render_history(parameters))
            case "/compare":
                self._send_page(self._render_comparison(parameters))
            case _:
                evaluation_id, _, name = path.removeprefix("/").partition("/")
                self._send_report(self._get_record(evaluation_id), name)

    def _render_history(self, parameters: Mapping[str, str]) -> str:
        key = SuiteKey(parameters.get("platform", ""), parameters.get("name", ""))
        reader, page_size = self.server.reader, store_pages.PAGE_SIZE
        if key not in reader.list_suite_keys():  # so that no parameter becomes a path unchecked
            raise _NotFoundError("The store has no such suite.")
        start_id = parameters.get("start")
        ids = [id for id in reader.list_ids(key) if not start_id or id <= start_id]
        # The extra evaluation is the baseline of the last row.
        evaluations = reader.read_evaluations(ids[: page_size + 1])
        next_id = ids[page_size] if len(ids) > page_size else None
        return store_pages.render_history_page(key, reader.read_suite(key), evaluations, next_id)

    def _render_comparison(self, parameters: Mapping[str, str]) -> str:
        from eval_pipeline.analysis.compare import compare

        # `compare` also accepts paths, so it receives only the ids of stored evaluations.
        before = self._get_record(parameters.get("baseline", ""))
        after = self._get_record(parameters.get("candidate", ""))
        compared = compare(before.id, after.id, store=self.server.store.location)
        return store_pages.render_comparison_page(compared.details, before, after)

    def _get_record(self, id: str) -> Record:
        if _EVALUATION_ID.fullmatch(id) and (record := self.server.store.get(id)):
            return record
        raise _NotFoundError("The store has no such evaluation.")

    def _send_report(self, record: Record, name: str) -> None:
        if name not in record.reports.list_names():
            raise _NotFoundError(f"Evaluation {record.id} has no such report.")
        with record.reports.open_reader(name) as file:
            content_type = mimetypes.guess_type(name)[0] or "text/plain"
            self._send_headers(HTTPStatus.OK, content_type, file.seek(0, os.SEEK_END))
            file.seek(0)
            shutil.copyfileobj(file, self.wfile)

    def _send_error_page(self, status: HTTPStatus, error: Exception) -> None:
        self._send_page(store_pages.render_error_page(status.phrase, str(error)), status)

    def _send_page(self, page: str, status: HTTPStatus = HTTPStatus.OK) -> None:
        content = page.encode(errors="replace")
        self._send_headers(status, "text/html; charset=utf-8", len(content))
        self.wfile.write(content)

    def _send_headers(self, status: HTTPStatus, content_type: str, length: int) -> None:
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("content-length", str(length))
        self.send_header("cache-control", "no-cache")  # a cached overview could show an old pass
        self.send_header("x-content-type-options", "nosniff")
        self.end_headers()


@contextlib.contextmanager
def serve_reports(store: Store, host: str, port: int) -> Iterator[str]:
    """Serve the overview at `/` and reports at `/ID/report.html`, and yield the base URL.

    Raises:
        InputError: `port` cannot be bound. If it is 0, the system chooses a free one.
    """
    try:
        server = _ReportServer(store, host, port)
    except OSError, OverflowError:
        raise InputError(f"port {port} cannot be used; choose another --port") from None
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}"
        finally:
            server.shutdown()
