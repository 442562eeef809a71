# Open chat, with the lengths of o3-mini's answers.
name: arena_hard
