from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("tasks_app", "0008_recorded_steps"),
    ]

    operations = [
        migrations.CreateModel(
            name="BrokerBinding",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("exchange", models.TextField()),
                ("routing_key", models.TextField()),
                (
                    "pattern",
                    models.TextField(help_text="For a topic, the routing key as a regular expression."),
                ),
                ("queue", models.TextField()),
                (
                    "expires_at",
                    models.DateTimeField(
                        help_text="The consumer of a temporary queue renews this.", null=True
                    ),
                ),
            ],
            options={
                "default_permissions": (),
                "constraints": [
                    models.UniqueConstraint(
                        fields=("exchange", "routing_key", "queue"), name="belfry_binding_once"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="BrokerMessage",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("queue", models.TextField()),
                ("priority", models.IntegerField()),
                ("content", models.TextField(help_text="The whole message, as kombu's JSON.")),
                ("deliveries", models.IntegerField(db_default=0)),
                (
                    "leased_until",
                    models.DateTimeField(
                        help_text="Its consumer renews this until it acknowledges.", null=True
                    ),
                ),
                (
                    "expires_at",
                    models.DateTimeField(help_text="Only for a message that is not persistent.", null=True),
                ),
            ],
            options={
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["queue", "-priority", "id"], name="belfry_message_order"),
                    models.Index(
                        condition=models.Q(("expires_at__isnull", False)),
                        fields=["expires_at"],
                        name="belfry_message_expiry",
                    ),
                ],
            },
        ),
    ]
