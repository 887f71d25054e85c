"""User-facing explanations of a search: alternatives, notes and the reasons in `NoPlanError`."""
