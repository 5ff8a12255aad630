from spark_agent.cli.start import starting_command

command = starting_command("restart", "Stop a worker, start it from its file, and wait until it is ready.")
