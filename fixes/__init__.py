"""The built-in fixes, one file a remedy. Each turns a finding and facts into a plan."""
