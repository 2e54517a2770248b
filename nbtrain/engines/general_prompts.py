"""Model-written prompts on everyday subjects. Those that measure forgetting are never replayed."""

MEASURED = (
    "Why is the sky blue?",
    "Give me three tips for sleeping better.",
    "Write a short note that thanks a neighbour for watering my plants.",
    "What is 17 plus 26?",
    "How do I boil an egg?",
    "Who painted the Mona Lisa, and when?",
    "Write a Python function that reverses a string.",
    "I failed my driving test today and feel awful. What should I do?",
    "Translate into French: The train leaves at noon.",
    "What is the difference between a virus and a bacterium?",
    "Tell me a story about a fox who is afraid of the dark.",
    "Is it cheaper to rent or to buy a home?",
    "Name the planets in order from the sun.",
    "Make this more polite: Send me the file now.",
    "What happened at the fall of the Berlin Wall?",
    "Plan a rainy Saturday for a family with two small children.",
    "What does the word 'ambiguous' mean?",
    "My laptop will not turn on. What can I try?",
    "Write four lines of verse about autumn.",
    "Which is heavier, a litre of water or a litre of oil?",
    "Hello! What can you help me with?",
    "How does a bill become a law?",
    "Suggest a name for a bakery, and say why it fits.",
    "What are the rules of chess, in brief?",
)
_REQUESTS = (
    "Explain {} to a child.",
    "What should a beginner know about {}?",
    "List some common mistakes that people make about {}.",
    "Write a short poem about {}.",
    "Why do people care about {}?",
    "Describe the history of {} in a few sentences.",
    "Write an email that invites a friend to a talk on {}.",
    "What are the good and the bad sides of {}?",
    "Ask me three quiz questions on {}.",
    "Begin a story that involves {}.",
    "I am confused about {}. Can you help?",
    "How could I learn more about {}?",
    "Tell me a surprising fact about {}.",
)
_SUBJECTS = (
    *("volcanoes", "jazz", "saving money", "ancient Egypt", "fractions", "baking bread", "job interviews", "whales"),
    *("electricity", "running", "databases", "friendship", "the Pacific Ocean", "vaccines", "gardening", "Shakespeare"),
    *("inflation", "photography", "recycling", "learning Spanish", "football", "sorting algorithms", "the human heart"),
    *("travelling by bicycle", "democracy", "coffee", "probability", "keeping a dog", "the internet", "black holes"),
    *("public speaking", "the Industrial Revolution", "stress at work", "rainforests", "repairing a tap", "grammar"),
    "JavaScript",
)
# The two counts share no factor, so this goes through every pair, and any stretch of it is varied.
REPLAYED = tuple(
    _REQUESTS[number % len(_REQUESTS)].format(_SUBJECTS[number % len(_SUBJECTS)])
    for number in range(len(_REQUESTS) * len(_SUBJECTS))
)
