"""Tags and filters of the admin's pages.

Django imports every module here as soon as the project renders any template of its own. So a tag that needs
`operations`, and with that most of Belfry, imports it when it is used.
"""
