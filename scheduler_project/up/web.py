"""The web server of `up`. It keeps no access log, since a query string can hold a password."""

import gc
import logging
import sys

import waitress

from scheduler_project.up.services import LOOPBACK
from scheduler_project.wsgi import application

if __name__ == "__main__":
    # A browser fetching one page's static files at once is enough to set off this warning.
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    gc.freeze()  # Thousands of rows set off full collections, which need not walk through Django.
    waitress.serve(
        application,
        listen=sys.argv[1],
        # A proxy that adds TLS can only be on this machine.
        trusted_proxy=LOOPBACK,
        trusted_proxy_headers="x-forwarded-proto",
    )
