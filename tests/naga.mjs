// node naga.mjs MODULE: reads WGSL sources as a JSON list, and prints each one's HLSL and MSL.
import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const { translate } = await import(pathToFileURL(process.argv[2]));

function translated(source) {
    try {
        return {
            hlsl: translate({ from: "wgsl", to: "hlsl", source, options: { shaderModel: "6_0" } }),
            msl: translate({ from: "wgsl", to: "msl", source, options: { langVersion: [2, 3] } }),
        };
    } catch (error) {
        return { error: error.formatted ?? String(error) };
    }
}

console.log(JSON.stringify(JSON.parse(readFileSync(0, "utf8")).map(translated)));
