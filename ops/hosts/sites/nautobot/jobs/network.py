from nautobot.apps.jobs import Job, StringVar, register_jobs
from nautobot.dcim.models import Manufacturer


class AddManufacturer(Job):
    title = StringVar()

    class Meta:
        has_sensitive_variables = False

    def run(self, title: str) -> str:
        self.logger.info("Adding %s", title)
        return Manufacturer.objects.get_or_create(name=title)[0].name


register_jobs(AddManufacturer)
