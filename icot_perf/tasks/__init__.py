"""Problems with their gold answers, and the rules that judge an output."""
