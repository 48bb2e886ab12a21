#!/usr/bin/env python
from scheduler_project.cli import main

if __name__ == "__main__":
    main()
