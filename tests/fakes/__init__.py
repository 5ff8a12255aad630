"""Stand-ins for engines. Each is a script: python tests/fakes/NAME.py --port N"""
