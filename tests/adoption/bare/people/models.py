from django.contrib.auth.base_user import AbstractBaseUser
from django.db import models


class Person(AbstractBaseUser):
    """A user model that does without django.contrib.auth in INSTALLED_APPS."""

    USERNAME_FIELD = "email"

    email = models.EmailField(unique=True)
