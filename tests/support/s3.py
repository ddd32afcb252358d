"""moto's S3 server on loopback, behind a door that can be shut in the middle of an upload.

It runs in a process of its own, so that the tests can go on forking. Run as a script, it prints its port.
"""

import sys
from pathlib import Path

from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

if __name__ == "__main__":
    controls, moto = Path(sys.argv[1]), DomainDispatcherApplication(create_backend_app)

    def door(request, respond):
        """While the file `outage` exists, nothing is answered. It begins at the upload that `outage-at` names."""
        trigger = controls / "outage-at"
        if request["REQUEST_METHOD"] == "PUT" and trigger.exists() and trigger.read_text() in request["PATH_INFO"]:
            request["wsgi.input"].read(100)
            trigger.rename(controls / "outage")
        if (controls / "outage").exists():
            request["werkzeug.socket"].shutdown(2)
            raise ConnectionError
        return moto(request, respond)

    server = make_server("127.0.0.1", 0, door, threaded=True)
    print(server.port, flush=True)
    server.serve_forever()
