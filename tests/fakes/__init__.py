"""Servers that stand in for engines that cannot run here. Each is a script: python tests/fakes/NAME.py --port N"""
