// A tool loop on the official TypeScript SDK, which knows nothing of otel-claude.
const Anthropic = require("@anthropic-ai/sdk");

async function main(isStream) {
  const client = new Anthropic();
  const request = {
    model: "claude-sonnet-4-6",
    max_tokens: isStream ? 128000 : 8000,
    tools: [{ name: "search", input_schema: { type: "object" } }],
    messages: [{ role: "user", content: "Where is my parcel?" }],
  };
  for (;;) {
    const reply = await (isStream ? client.messages.stream(request).finalMessage() : client.messages.create(request));
    const calls = reply.content.filter((block) => block.type === "tool_use");
    if (calls.length === 0) return reply.content[0].text;
    const results = calls.map((call) => ({ type: "tool_result", tool_use_id: call.id, content: "At the depot." }));
    request.messages.push({ role: "assistant", content: reply.content }, { role: "user", content: results });
  }
}

main(process.argv[2] === "stream").then(console.log, (error) => {
  console.log(`Failed: ${error.message}`);
  process.exitCode = 1;
});
