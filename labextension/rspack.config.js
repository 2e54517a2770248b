// The default ids hash the checkout's path, so a build anywhere else would look stale.
module.exports = { optimization: { moduleIds: "natural" } };
