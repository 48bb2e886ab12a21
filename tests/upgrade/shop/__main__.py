import json
import pkgutil
import sys

import django

django.setup()
function = pkgutil.resolve_name(f"tests.upgrade.shop.{sys.argv[1]}")
print(json.dumps(function(*json.loads(sys.argv[2]))))
