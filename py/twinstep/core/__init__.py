"""Everything that does not depend on a framework. `framework.Framework` is its window on one."""
