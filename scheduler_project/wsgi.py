from django.core.exceptions import ImproperlyConfigured
from django.core.wsgi import get_wsgi_application

from scheduler_project import environment

if not environment.has_server():
    raise ImproperlyConfigured(environment.NO_SERVER)

application = get_wsgi_application()
