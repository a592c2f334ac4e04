"""Drop-in versions of other tools' functions, with those tools' names, arguments and results.

The modules are ``unilab``, ``rllib`` and ``green``. None of them imports the tool that it replaces.
"""
