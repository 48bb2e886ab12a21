from django.contrib.admin import AdminSite
from django.contrib.admin.apps import AdminConfig


class Office(AdminSite):
    site_header = "The back office"


class OfficeConfig(AdminConfig):
    default_site = "host.office.Office"
