from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("tasks_app", "0018_history_index")]
    operations = [
        migrations.AlterModelOptions("recurrenttask", {"verbose_name": "schedule"}),
        migrations.AlterModelOptions("workertask", {"verbose_name": "task"}),
    ]
