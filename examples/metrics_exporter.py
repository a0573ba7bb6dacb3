#!/usr/bin/env python3
"""Serve the `metrics` files over HTTP, for Prometheus.

    metrics_exporter.py [[HOST:]PORT]         (default: 127.0.0.1:9564)

/nodes/NAME/metrics   that server's file; /metrics is that of the server we are attached to
/targets              all servers, for Prometheus's http_sd_configs

It asks for no password, and serves nothing else of the tree.
"""

import json
import re
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import uemfs

cluster = uemfs.connect(patience_s=0)


class Exporter(BaseHTTPRequestHandler):
    timeout = 30

    def do_GET(self):
        try:
            if self.path == "/targets":
                self.answer(200, json.dumps(self.targets()).encode(), "application/json")
            elif re.fullmatch(r"(/nodes/\w[\w.-]*)?/metrics", self.path):
                self.answer(200, cluster.read(self.path), "text/plain; version=0.0.4")
            else:
                self.answer(404, b"try /metrics, /nodes/NAME/metrics or /targets\n")
        except OSError as error:
            status = 404 if isinstance(error, FileNotFoundError) else 503
            self.answer(status, f"{error.strerror}\n".encode())

    def targets(self):
        lines = cluster.read("proc/query/kind=node,registry/status").decode().splitlines()
        return [
            {
                "targets": [self.headers["Host"]],
                "labels": {"instance": name, "__metrics_path__": f"/nodes/{name}/metrics"},
            }
            for name, *_ in map(str.split, lines)
        ]

    def answer(self, status, body, kind="text/plain"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(body)

    def log_request(self, *_):
        pass


host, _, port = (sys.argv[1] if sys.argv[1:] else "9564").rpartition(":")
with ThreadingHTTPServer((host or "127.0.0.1", int(port)), Exporter) as server:
    print("serving at http://{}:{}".format(*server.server_address), flush=True)
    server.serve_forever()
