"""The built-in executors. docs/guide/plugin-tools.md specifies their contract."""
