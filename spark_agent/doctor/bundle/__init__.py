"""The parts of a bundle, made fit for a public forum."""
