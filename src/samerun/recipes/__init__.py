"""The built-in recipes, one package each. They use only public names of the core, so a user can copy one."""
