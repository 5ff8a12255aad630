from spark_agent.cli import main

main()
