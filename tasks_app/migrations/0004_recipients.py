from django.db import migrations, models

DELIVERY = [
    ("held", "Held until the hour is over"),
    ("pending", "Waiting to be mailed"),
    ("sent", "Mailed"),
    ("partly", "Mailed to some"),
    ("refused", "Refused"),
    ("not_mailed", "Not mailed"),
]


class Migration(migrations.Migration):
    dependencies = [("tasks_app", "0003_pending_endings")]

    operations = [
        migrations.AlterModelTable("alerttally", "tasks_app_alerttally"),
        migrations.RenameModel("AlertTally", "AlertCounter"),
        migrations.AddField(
            "notification",
            "addressed",
            models.BooleanField(db_default=False, help_text="Its recipients have been decided."),
        ),
        migrations.AlterField(
            "notification", "delivery", models.CharField(choices=DELIVERY, default="pending", max_length=10)
        ),
        migrations.CreateModel(
            "Recipient",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "notification",
                    models.ForeignKey("tasks_app.notification", models.CASCADE, related_name="recipients"),
                ),
                ("address", models.TextField()),
                ("delivery", models.CharField(choices=DELIVERY, default="pending", max_length=10)),
                ("send_after", models.DateTimeField()),
                ("error", models.TextField(blank=True)),
            ],
            options={
                "default_permissions": (),
                "indexes": [
                    models.Index(
                        name="belfry_recipient_waiting",
                        fields=["send_after"],
                        condition=models.Q(delivery="pending"),
                    )
                ],
            },
        ),
    ]
