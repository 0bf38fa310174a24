"""A loopback file server that supports byte ranges, and fails on request."""

import socket
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler


class FaultyHandler(BaseHTTPRequestHandler):
    """Serves `server.directory`. Each request consumes one of `server.faults`, and is recorded in `server.requests`."""

    @classmethod
    def install(cls, server):
        server.RequestHandlerClass = cls
        server.faults, server.requests, server.retry_after = [], [], None
        server.evaluates_range = server.evaluates_if_range = server.sends_etag = True
        server.stall_ended = threading.Event()
        return server

    def do_GET(self):
        server, range_header = self.server, self.headers["Range"]
        server.requests.append((self.path[1:], range_header))
        fault = server.faults.pop(0) if server.faults else None
        if isinstance(fault, int):
            self.send_headers(fault, {"Retry-After": server.retry_after})
            return
        content = (server.directory / self.path[1:]).read_bytes()
        etag = f'"{zlib.crc32(content)}"' if server.sends_etag else None
        is_current = self.headers["If-Range"] in (None, etag) or not server.evaluates_if_range
        offset = int(range_header[6:-1]) if range_header and server.evaluates_range and is_current else 0
        if offset >= len(content):
            self.send_headers(416, {})
            return
        body = content[offset:]
        content_range = f"bytes {offset}-{len(content) - 1}/{len(content)}" if offset else None
        headers = {"ETag": etag, "Content-Length": len(body), "Content-Range": content_range}
        if not offset:  # a response to If-Range may omit it
            headers["Last-Modified"] = "Mon, 01 Jan 2024 00:00:00 GMT" if etag else None
        self.send_headers(206 if offset else 200, headers)
        self.wfile.write(body[: len(body) // 2] if fault else body)
        if fault == "stall":
            server.stall_ended.wait(60)
            self.wfile.write(body[len(body) // 2 :])
        elif fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()

    def send_headers(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
