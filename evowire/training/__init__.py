"""The engines that fit a network's weights, their training budgets, and the teacher."""
