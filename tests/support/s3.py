"""moto's S3 server on loopback, behind a door that can be shut in the middle of an upload, or deny deletes.

It runs in a process of its own, so that the tests can go on forking. Run as a script, it prints its port.
"""

import io
import re
import sys
from pathlib import Path

from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Response

DENIED = "<Code>AccessDenied</Code><Message>Access Denied</Message>"


def denial(request, pattern):
    """S3's answer to a delete of keys that match `pattern`. A bulk delete has status 200, and an error for each key."""
    if request["REQUEST_METHOD"] == "DELETE" and re.search(pattern, request["PATH_INFO"]):
        return Response(f"<Error>{DENIED}</Error>", 403)
    if request["REQUEST_METHOD"] == "POST" and request["QUERY_STRING"].startswith("delete"):
        body = request["wsgi.input"].read(int(request["CONTENT_LENGTH"]))
        request["wsgi.input"] = io.BytesIO(body)
        if keys := [key for key in re.findall("<Key>(.*?)</Key>", body.decode()) if re.search(pattern, key)]:
            errors = "".join(f"<Error><Key>{key}</Key>{DENIED}</Error>" for key in keys)
            return Response(f"<DeleteResult>{errors}</DeleteResult>")
    return None


if __name__ == "__main__":
    controls, moto = Path(sys.argv[1]), DomainDispatcherApplication(create_backend_app)

    def door(request, respond):
        """While the file `outage` exists, nothing is answered. It begins at the upload that `outage-at` names.

        Keys that match the pattern in the file `undeletable` cannot be deleted.
        """
        trigger, undeletable = controls / "outage-at", controls / "undeletable"
        if request["REQUEST_METHOD"] == "PUT" and trigger.exists() and trigger.read_text() in request["PATH_INFO"]:
            request["wsgi.input"].read(100)
            trigger.rename(controls / "outage")
        if (controls / "outage").exists():
            request["werkzeug.socket"].shutdown(2)
            raise ConnectionError
        answer = denial(request, undeletable.read_text()) if undeletable.exists() else None
        return (answer or moto)(request, respond)

    server = make_server("127.0.0.1", 0, door, threaded=True)
    print(server.port, flush=True)
    server.serve_forever()
