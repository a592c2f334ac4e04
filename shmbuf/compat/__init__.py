"""Other tools' names, arguments and results on top of shmbuf: ``unilab``, ``rllib``, ``green``.

None of them needs the tool that it stands in for.
"""
