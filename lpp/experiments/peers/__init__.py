"""`+exp=peers`: the same prompts to the same lengths on lpp and on other engines."""
