"""The modules that the finder supplies. It loads each under the name of the one it stands in for.

Their classes therefore pickle under upstream's names, and load with the real extension too.
"""
