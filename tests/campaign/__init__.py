"""A mixed `load` runs on a `fleet` of real processes through random `faults`. Then a `checker` judges."""
