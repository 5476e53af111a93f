// Calls with the Vercel AI SDK until it is refused, then prints what it saw. OPENAI_BASE_URL is the gateway.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText } from "ai";

let requests = 0;
const model = createOpenAI({ fetch: (...request) => (requests++, fetch(...request)) }).chat("gpt-4.1");
try {
  for (const prompt of ["Where is my refund?", "And now?", "And now, please?"]) await generateText({ model, prompt });
} catch (error) {
  const refusal = error.responseHeaders?.["x-tailstop-refusal"];
  console.log(JSON.stringify({ requests, status: error.statusCode, refusal }));
}
